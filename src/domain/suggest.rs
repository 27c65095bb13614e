//! "Did you mean" suggestions for misspelled names, by edit distance.

/// Returns the candidate closest to `word`, ignoring case, if at most a third of the characters differ.
pub fn find_closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    let length = word.chars().count();
    // Edit distance takes quadratic time, and no valid name is this long.
    if length > 200 {
        return None;
    }
    let max_distance = (length / 3).max(1);
    candidates
        .into_iter()
        .filter(|candidate| candidate.chars().count().abs_diff(length) <= max_distance)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= max_distance)
        .min()
        .map(|(_, candidate)| candidate)
}

/// Returns the end of an error message: a question that suggests the closest candidate, or else `fallback_hint`.
pub fn format_suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>, fallback_hint: &str) -> String {
    find_closest_match(word, candidates)
        .map_or_else(|| fallback_hint.to_owned(), |name| format!("did you mean {name:?}?"))
}
