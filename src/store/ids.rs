//! Converts typed ids to and from `bigint` parameters and columns.

use std::error::Error;

use bytes::BytesMut;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

use crate::domain::ids::{FencingToken, RunId};

macro_rules! impl_bigint_conversions {
    ($id:ident) => {
        impl ToSql for $id {
            fn to_sql(&self, sql_type: &Type, buffer: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
                self.0.to_sql(sql_type, buffer)
            }

            accepts!(INT8);
            to_sql_checked!();
        }

        impl FromSql<'_> for $id {
            fn from_sql(sql_type: &Type, bytes: &[u8]) -> Result<$id, Box<dyn Error + Sync + Send>> {
                i64::from_sql(sql_type, bytes).map($id)
            }

            accepts!(INT8);
        }
    };
}

impl_bigint_conversions!(RunId);
impl_bigint_conversions!(FencingToken);
