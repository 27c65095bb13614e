//! Redacts the secrets that a run has read from everything that is stored about the run.
//!
//! Masking prevents accidental disclosure only: a script can always leak a secret in an encoding that is not listed
//! here.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use memchr::memmem::find_iter;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const REDACTION: &str = "***";
/// The suffix of a text that was truncated at a length limit before it could be masked.
pub const TRUNCATION_SUFFIX: &str = "… (cut off)";
/// Follows the host and port in the allowlist error of `fetch`, which must show both to be useful.
pub const HOST_NOT_ALLOWED_SUFFIX: &str = " is not among the hosts in the daemon's --allow-net";
/// The number of consecutive bytes of a secret that count as a fragment. V8 quotes this many bytes of invalid JSON.
const FRAGMENT_BYTES: usize = 10;
/// A shorter base64 string would match unrelated text by chance.
const MIN_BASE64_LENGTH: usize = 8;

/// The characters that `encodeURIComponent` escapes.
const URI_COMPONENT_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');

/// The secrets to redact. Until a secret is added, masking allocates nothing and returns its input.
#[derive(Default)]
pub struct SecretMask {
    encodings: BTreeSet<String>,
    fragments: BTreeSet<[u8; FRAGMENT_BYTES]>,
    /// The fragments in the host of a secret URL that has a path or a query. They are not masked before
    /// `HOST_NOT_ALLOWED_SUFFIX`.
    host_fragments: BTreeSet<[u8; FRAGMENT_BYTES]>,
}

fn escape_json(text: &str) -> String {
    let quoted_text = serde_json::to_string(text).expect("a string is serializable");
    quoted_text[1..quoted_text.len() - 1].to_owned()
}

/// Returns the base64 characters that depend only on `secret`, for each of its possible offsets in a three-byte group.
fn list_base64_encodings(secret: &str) -> impl Iterator<Item = String> {
    let embedded_encodings = (0..3).flat_map(move |padding: usize| {
        let bytes = [&[0; 2][..padding], secret.as_bytes()].concat();
        let secret_range = (padding * 4).div_ceil(3)..bytes.len() * 4 / 3;
        [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|alphabet| alphabet.encode(&bytes)[secret_range.clone()].to_owned())
    });
    embedded_encodings.chain([STANDARD_NO_PAD.encode(secret)]).filter(|text| text.len() >= MIN_BASE64_LENGTH)
}

impl SecretMask {
    pub fn add_secret(&mut self, secret: &str) {
        // An HTTP header value is trimmed, so the secret may appear without its surrounding whitespace.
        let secret = secret.trim();
        if secret.is_empty() || !self.encodings.insert(secret.to_owned()) {
            return;
        }
        let encode_in_url = |set_component: fn(&mut url::Url, &str), start: url::Position| {
            let mut url = url::Url::parse("http://host/").expect("the literal is a valid URL");
            set_component(&mut url, secret);
            // URL parsing removes dot segments from a path, and a shortened remainder could match unrelated text.
            Some(url[start..].trim_start_matches('/').to_owned()).filter(|text| text.len() >= secret.len())
        };
        self.encodings.extend(encode_in_url(|url, text| url.set_path(text), url::Position::BeforePath));
        self.encodings.extend(encode_in_url(|url, text| url.set_query(Some(text)), url::Position::BeforeQuery));
        self.encodings.extend(list_base64_encodings(secret).chain([
            escape_json(secret),
            escape_json(&escape_json(secret)),
            secret.replace('\'', "''"),
            utf8_percent_encode(secret, URI_COMPONENT_ESCAPES).to_string(),
            url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        ]));
        let url = url::Url::parse(secret).ok().filter(|url| url[url::Position::BeforePath..].len() > 1);
        let host = url.as_ref().map_or("", |url| &url[url::Position::BeforeHost..url::Position::AfterPort]);
        for fragment in secret.as_bytes().array_windows() {
            let is_in_host = host.as_bytes().array_windows().any(|window| window == fragment);
            if is_in_host { &mut self.host_fragments } else { &mut self.fragments }.insert(*fragment);
        }
    }

    /// Masks human-readable `text`. Fragments of a secret are masked too, since errors quote and truncate values in
    /// many ways.
    pub fn mask_text(&self, text: String) -> String {
        if self.encodings.is_empty() {
            return text;
        }
        let mut ranges = self.find_complete_secrets(&text);
        let windows = text.as_bytes().array_windows().enumerate();
        let is_rejected_host = |offset: usize| {
            // No DNS name has 300 bytes, and the limit bounds the search in a text without spaces.
            let host_length = text.as_bytes()[offset..].iter().take(300).position(|byte| *byte == b' ');
            host_length.is_some_and(|host_length| text[offset + host_length..].starts_with(HOST_NOT_ALLOWED_SUFFIX))
        };
        let is_secret = |(offset, window): &(usize, &[u8; FRAGMENT_BYTES])| {
            self.fragments.contains(*window) || (self.host_fragments.contains(*window) && !is_rejected_host(*offset))
        };
        ranges.extend(windows.filter(is_secret).map(|(offset, _)| offset..offset + FRAGMENT_BYTES));
        for (truncation_offset, _) in text.match_indices(TRUNCATION_SUFFIX) {
            let preceding_bytes = &text.as_bytes()[..truncation_offset];
            let find_prefix_length = |encoding: &String| {
                (1..encoding.len()).rfind(|&n| preceding_bytes.ends_with(&encoding.as_bytes()[..n]))
            };
            ranges.extend(
                self.encodings
                    .iter()
                    .filter_map(find_prefix_length)
                    .map(|length| truncation_offset - length..truncation_offset),
            );
        }
        redact_ranges(&text, ranges).unwrap_or(text)
    }

    /// Masks `text` that may have been truncated without `TRUNCATION_SUFFIX`.
    pub fn mask_truncated_text(&self, text: String) -> String {
        let masked_text = self.mask_text(text + TRUNCATION_SUFFIX);
        masked_text.strip_suffix(TRUNCATION_SUFFIX).unwrap_or(&masked_text).to_owned()
    }

    /// Masks machine-readable `json`, which stays valid. Only complete secrets are masked, in strings, keys and
    /// numbers, since a value may share a fragment with a secret, such as the start of a URL.
    pub fn mask_json(&self, json: String) -> String {
        if self.encodings.is_empty() {
            return json;
        }
        let (mut masked_json, mut remaining_json) = (String::with_capacity(json.len()), json.as_str());
        while let Some(token_offset) = remaining_json.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
            masked_json.push_str(&remaining_json[..token_offset]);
            remaining_json = &remaining_json[token_offset..];
            let (length, replacement) = if remaining_json.starts_with('"') {
                let mut strings = serde_json::Deserializer::from_str(remaining_json).into_iter::<String>();
                let Some(Ok(text)) = strings.next() else { return format!("\"{REDACTION}\"") };
                (strings.byte_offset(), redact_ranges(&text, self.find_complete_secrets(&text)))
            } else {
                let length = remaining_json
                    .find(|c| !matches!(c, '0'..='9' | '-' | '+' | '.' | 'e' | 'E'))
                    .unwrap_or(remaining_json.len());
                (length, self.encodings.contains(&remaining_json[..length]).then(|| REDACTION.to_owned()))
            };
            match replacement {
                Some(text) => masked_json.extend(["\"", &escape_json(&text), "\""]),
                None => masked_json.push_str(&remaining_json[..length]),
            }
            remaining_json = &remaining_json[length..];
        }
        masked_json + remaining_json
    }

    fn find_complete_secrets(&self, text: &str) -> Vec<Range<usize>> {
        let candidates = self.encodings.iter().filter(|encoding| encoding.len() <= text.len());
        candidates
            .flat_map(|encoding| find_iter(text.as_bytes(), encoding).map(|offset| offset..offset + encoding.len()))
            .collect()
    }
}

/// Replaces each group of overlapping or adjacent `ranges` with `REDACTION`. Returns `None` if `ranges` is empty.
fn redact_ranges(text: &str, mut ranges: Vec<Range<usize>>) -> Option<String> {
    ranges.sort_by_key(|range| range.start);
    let (mut redacted_text, mut previous_end) = (String::new(), None);
    for range in ranges {
        let start_offset = text.floor_char_boundary(range.start);
        if previous_end.is_none_or(|previous_end| previous_end < start_offset) {
            redacted_text.extend([&text[previous_end.unwrap_or(0)..start_offset], REDACTION]);
        }
        previous_end = previous_end.max(Some(text.ceil_char_boundary(range.end)));
    }
    Some(redacted_text + &text[previous_end?..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    /// A pattern for secrets that share no character with the surrounding text in these tests.
    const SECRET_PATTERN: &str = r#"[A-Z][A-Z0-9"\\/é😀\n\t%'&]{2,40}[A-Z]"#;

    fn build_mask(secrets: &[&str]) -> SecretMask {
        let mut mask = SecretMask::default();
        secrets.iter().for_each(|secret| mask.add_secret(secret));
        mask
    }

    #[test]
    fn overlapping_secrets_are_both_masked() {
        assert_eq!(build_mask(&["abcd", "cdef", "bc"]).mask_text("-abcdef-bc".into()), "-***-***");
    }

    #[test]
    fn rejected_host_is_unmasked_only_if_secret_url_has_path() {
        const URL: &str = "https://hooks.example.test/T0/KEY";
        let mask_allowlist_error = |secrets: &[&str]| {
            build_mask(secrets)
                .mask_text(format!("hooks.example.test:443{HOST_NOT_ALLOWED_SUFFIX}"))
                .replace(HOST_NOT_ALLOWED_SUFFIX, "")
        };
        assert_eq!(mask_allowlist_error(&[URL]), "hooks.example.test:443");
        for only_host in ["hooks.example.test", "https://hooks.example.test", "https://hooks.example.test/"] {
            assert_eq!(
                [mask_allowlist_error(&[only_host]), mask_allowlist_error(&[URL, only_host])],
                ["***:443", "***:443"]
            );
        }
        assert_eq!(mask_allowlist_error(&[URL, "hooks"]), "***.example.test:443");
        assert_eq!(build_mask(&[URL]).mask_text("to hooks.example.test now".into()), "to *** now");
        assert_eq!(
            build_mask(&[URL]).mask_text(format!("{URL}{HOST_NOT_ALLOWED_SUFFIX}")),
            format!("***{HOST_NOT_ALLOWED_SUFFIX}")
        );
    }

    #[test]
    fn json_masks_only_complete_secrets() {
        let mask = build_mask(&["https://hooks.test/T0/KEY", "1234"]);
        let data =
            r#"{"next":"https://hooks.test/2","n":[1234,12345,1.5e300,123456789012345678901234567890],"t":true}"#;
        assert_eq!(mask.mask_json(data.into()), data.replace("[1234,", r#"["***","#));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn truncated_secret_is_masked(secret in SECRET_PATTERN, truncation_offset in 1..100usize, escaped: bool) {
            let encoded_secret = if escaped { escape_json(&secret) } else { secret.clone() };
            let line = format!("is: {}{TRUNCATION_SUFFIX}", &encoded_secret[..encoded_secret.floor_char_boundary(truncation_offset)]);
            prop_assert_eq!(build_mask(&[&secret]).mask_text(line), format!("is: ***{TRUNCATION_SUFFIX}"));
        }

        #[test]
        fn masked_json_keeps_its_structure(secret in SECRET_PATTERN, other in "[a-z ]{0,9}") {
            let build_document = |secret: &str| json!({ secret: [format!("{other}{secret}"), json!([secret]).to_string(), &other] });
            let masked_json: Value = serde_json::from_str(&build_mask(&[&secret]).mask_json(build_document(&secret).to_string())).unwrap();
            prop_assert_eq!(masked_json, build_document("***"));
        }

        #[test]
        fn basic_authentication_header_is_masked(secret in "[A-Z0-9]{8,40}", user in "[a-z]{1,6}") {
            let header = STANDARD_NO_PAD.encode(format!("{user}:{secret}"));
            let masked_header = build_mask(&[&secret]).mask_text(header);
            prop_assert!(masked_header.replace(REDACTION, "").len() <= (user.len() + 1) * 4 / 3 + 2, "{}", masked_header);
        }
    }
}
