//! Role fixtures for tests of access control.

use super::database::{SqlClient, TestDatabase};

/// A login role. Dereferences to a connection as the role, and displays as the role's name.
pub struct Role {
    name: String,
    client: SqlClient,
}

impl Role {
    /// Creates a login role that has no access to pgjobd.
    pub fn new(test_db: &TestDatabase, name: &str) -> Role {
        let name = test_db.create_role(name);
        Role { client: test_db.connect(&name), name }
    }

    /// Creates a login role and calls `grant_access` for it.
    pub fn create_tenant(test_db: &TestDatabase, name: &str) -> Role {
        let role = Role::new(test_db, name);
        test_db.query(&format!("select grant_access('{role}')"));
        role
    }
}

impl std::ops::Deref for Role {
    type Target = SqlClient;

    fn deref(&self) -> &SqlClient {
        &self.client
    }
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// A database with three tenants, and the role `unprivileged_role`, which has no access.
pub struct MultiTenantFixture {
    pub test_db: TestDatabase,
    pub shop: Role,
    pub bank: Role,
    pub caller: Role,
    pub unprivileged_role: Role,
}

impl MultiTenantFixture {
    /// Creates the database and its roles, without starting a daemon. Every role may create objects in `public`, which
    /// is the default in PostgreSQL 14.
    pub fn new() -> MultiTenantFixture {
        let test_db = TestDatabase::new();
        test_db.superuser.query("grant create on schema public to public");
        let [shop, bank, caller] = ["shop", "bank", "caller"].map(|name| Role::create_tenant(&test_db, name));
        MultiTenantFixture { shop, bank, caller, unprivileged_role: Role::new(&test_db, "unprivileged"), test_db }
    }
}
