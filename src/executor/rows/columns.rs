//! The names and types of a result's columns.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use tokio_postgres::types::{Kind, Type};

use super::binary::BINARY_TYPES;

/// The `pg_type` entry of a type that is not built in.
#[derive(Debug, Deserialize)]
pub struct CatalogType {
    /// The base type, if this is a domain.
    pub base_oid: Option<u32>,
    /// The element type, if this is an array.
    pub element_oid: Option<u32>,
    /// Separates the elements of an array in text format.
    pub delimiter: char,
}

/// A type with all domains replaced by their base types.
#[derive(Debug)]
pub enum ColumnType {
    /// `None` is a type that is not built in.
    Scalar(Option<Type>),
    Array {
        element: Box<ColumnType>,
        delimiter: char,
    },
}

impl ColumnType {
    /// `catalog` has every type that `oid` depends on and that is not built in.
    pub fn resolve(oid: u32, catalog: &HashMap<u32, CatalogType>) -> ColumnType {
        let build_array = |element_oid, delimiter| ColumnType::Array {
            element: Box::new(ColumnType::resolve(element_oid, catalog)),
            delimiter,
        };
        match (Type::from_oid(oid), catalog.get(&oid)) {
            // The vector types are printed without braces.
            (Some(Type::INT2_VECTOR | Type::OID_VECTOR), _) => ColumnType::Scalar(None),
            (Some(Type::RECORD_ARRAY), _) => build_array(Type::RECORD.oid(), ','),
            (Some(built_in), _) => match built_in.kind() {
                Kind::Array(element) => build_array(element.oid(), if *element == Type::BOX { ';' } else { ',' }),
                _ => ColumnType::Scalar(Some(built_in)),
            },
            (None, Some(CatalogType { base_oid: Some(base_oid), .. })) => ColumnType::resolve(*base_oid, catalog),
            (None, Some(CatalogType { element_oid: Some(oid), delimiter, .. })) => build_array(*oid, *delimiter),
            (None, _) => ColumnType::Scalar(None),
        }
    }

    /// Returns whether values of this type must be requested in binary format.
    pub fn is_binary(&self) -> bool {
        match self {
            ColumnType::Scalar(scalar) => scalar.as_ref().is_some_and(|scalar| BINARY_TYPES.contains(scalar)),
            ColumnType::Array { element, .. } => element.is_binary(),
        }
    }
}

/// Appends to each repeated name the lowest suffix, from `_2` on, that gives a name which no other column has.
///
/// `_deduplicate_names` in `sql/internal/queue/row_values.sql` implements the same rule.
pub fn deduplicate_names(names: &[&str]) -> Vec<String> {
    let mut taken_names: HashSet<String> = names.iter().map(|name| (*name).to_owned()).collect();
    let mut seen_names = HashSet::new();
    let make_unique = |name: &&str| {
        if seen_names.insert((*name).to_owned()) {
            return (*name).to_owned();
        }
        let mut candidates = (2..).map(|suffix: u32| format!("{name}_{suffix}"));
        candidates.find(|candidate| taken_names.insert(candidate.clone())).expect("the suffixes outnumber the columns")
    };
    names.iter().map(make_unique).collect()
}
