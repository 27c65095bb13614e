-- Creates the tables that the feeds read. Submit this job once, before subscribing.
create table example_shop (id integer primary key, name text not null, region text not null);
create table example_sale (shop integer not null references example_shop, cents integer not null);

insert into example_shop values (1, 'Harbour', 'north'), (2, 'Station', 'north'), (3, 'Market', 'south');
insert into example_sale values (1, 1250), (1, 400), (2, 2100), (3, 990);
