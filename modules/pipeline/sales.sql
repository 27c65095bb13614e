-- A feed without vars, which runs once for all subscribers regardless of their region.
select shop, sum(cents) as cents
from example_sale
group by shop
order by shop;
