//! Transposes rows into the arrays that bulk queries take as parameters.

/// Collects one `field` of each of `items`, to be bound as an array.
pub(super) fn collect_column<'a, T: 'a, V>(
    items: impl IntoIterator<Item = &'a T>,
    field: impl FnMut(&'a T) -> V,
) -> Vec<V> {
    items.into_iter().map(field).collect()
}
