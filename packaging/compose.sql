-- compose.yaml mounts this script, which runs once when the PostgreSQL data volume is initialized.
\getenv password DAEMON_PASSWORD
create role pgjobd login password :'password';
create database pgjobd owner pgjobd;
