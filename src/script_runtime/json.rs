//! Parses JSON into V8 values without losing digits, and makes the JSON that scripts produce acceptable to jsonb.

use std::borrow::Cow;

use v8::PinScope;

use super::hooks::Hooks;
use super::values::{Returned, call_function, create_string};

/// A double keeps any decimal of this many digits, unless its exponent is extreme.
const EXACT_DIGITS: usize = 15;
/// This many significant digits identify any double, so a decimal that has more is not a printed float.
const MAX_FLOAT_DIGITS: usize = 17;
pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// An integer beyond 2^53 becomes a BigInt, and a decimal that is not a printed double becomes a string.
pub fn parse<'s>(scope: &mut PinScope<'s, '_>, json: &str) -> Returned<'s> {
    let (json, has_big_integer) = protect_digits(json);
    let json = create_string(scope, &json)?;
    if has_big_integer {
        return call_function(scope, &Hooks::get(scope).parse_with_big_ints, &[json]);
    }
    v8::json::parse(scope, json.cast())
}

/// Quotes the decimals that are not printed doubles, and says whether an integer needs a BigInt.
fn protect_digits(json: &str) -> (Cow<'_, str>, bool) {
    let bytes = json.as_bytes();
    let (mut quoted, mut copied, mut has_big_integer, mut index) = (String::new(), 0, false, 0);
    while let Some(&byte) = bytes.get(index) {
        let start = index;
        index += 1;
        if byte == b'"' {
            index = find_string_end(bytes, index);
        } else if byte == b'-' || byte.is_ascii_digit() {
            let (mut decimal, mut exponent) = (false, false);
            loop {
                match bytes.get(index) {
                    Some(b'0'..=b'9' | b'+' | b'-') => {}
                    Some(b'.') => decimal = true,
                    Some(b'e' | b'E') => exponent = true,
                    _ => break,
                }
                index += 1;
            }
            if index - start <= EXACT_DIGITS && !exponent {
                continue;
            }
            let number = &json[start..index];
            if !decimal && !exponent {
                has_big_integer |= !number.parse::<i64>().is_ok_and(|it| it.unsigned_abs() <= MAX_SAFE_INTEGER);
            } else if !is_printed_double(number) {
                quoted.extend([&json[copied..start], "\"", number, "\""]);
                copied = index;
            }
        }
    }
    (if copied == 0 { json.into() } else { (quoted + &json[copied..]).into() }, has_big_integer)
}

fn find_string_end(bytes: &[u8], mut index: usize) -> usize {
    while let Some(offset) = bytes.get(index..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if bytes[index + offset] == b'"' {
            return index + offset + 1;
        }
        index += offset + 2;
    }
    bytes.len()
}

/// Whether `number` is the shortest form of its nearest double, or that double rounded to at most `MAX_FLOAT_DIGITS`
/// digits. A tie may be rounded in either direction: PostgreSQL and V8 round it to even, and Rust rounds it up.
fn is_printed_double(number: &str) -> bool {
    /// The largest number of digits that always fits in a `u128`.
    const PRECISION: usize = 38;
    let Some(double) = number.parse::<f64>().ok().filter(|double| double.is_finite()) else { return false };
    let digits = get_significant_digits(number);
    if digits.len() > MAX_FLOAT_DIGITS {
        return false;
    } else if digits == get_significant_digits(&format!("{double:e}")) {
        return true;
    }
    let scale = |digits: &str| format!("{digits:0<PRECISION$}").parse::<u128>().expect("PRECISION digits fit in u128");
    let exact_digits = get_significant_digits(&format!("{double:.*e}", PRECISION - 1));
    let last_digit_unit = 10_u128.pow((PRECISION - digits.len()) as u32);
    scale(&digits).abs_diff(scale(&exact_digits)) <= last_digit_unit / 2
}

/// The digits of the mantissa, without leading and trailing zeros.
fn get_significant_digits(number: &str) -> String {
    let mantissa: String =
        number.chars().take_while(|c| !matches!(c, 'e' | 'E')).filter(char::is_ascii_digit).collect();
    mantissa.trim_matches('0').to_owned()
}

/// Replaces lone surrogates in the output of `JSON.stringify`, which escapes no others.
pub fn replace_lone_surrogates(json: String) -> String {
    replace_escapes(json, is_surrogate)
}

/// Replaces U+0000 as well.
pub fn make_storable(json: String) -> String {
    replace_escapes(json, |unit| unit == 0 || is_surrogate(unit))
}

fn is_surrogate(unit: u16) -> bool {
    (0xd800..0xe000).contains(&unit)
}

fn replace_escapes(mut json: String, is_invalid: impl Fn(u16) -> bool) -> String {
    let mut index = 0;
    while let Some(offset) = json.as_bytes().get(index..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        index += offset + 2;
        let unit =
            json.get(index - 1..index + 4).and_then(|escape| u16::from_str_radix(escape.strip_prefix('u')?, 16).ok());
        if unit.is_some_and(&is_invalid) {
            json.replace_range(index..index + 4, "fffd");
        }
    }
    json
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn doubles_and_strings_are_left_alone(double in proptest::num::f64::NORMAL, text in r#"["\\0-9.é]{0,60}"#) {
            let json = format!("[{}, {double:e}]", serde_json::json!(text));
            prop_assert_eq!(protect_digits(&json), (Cow::from(&json), false));
        }

        #[test]
        fn a_double_is_recognized_at_any_precision(
            double in proptest::num::f64::NORMAL | proptest::num::f64::SUBNORMAL,
            single in proptest::num::f32::NORMAL,
            fraction_digits in 0..MAX_FLOAT_DIGITS,
        ) {
            for value in [double, f64::from(single)] {
                for number in [format!("{value:.fraction_digits$e}"), serde_json::json!(value).to_string()] {
                    // Rounding the largest doubles up overflows.
                    prop_assert_eq!(is_printed_double(&number), number.parse::<f64>().unwrap().is_finite(), "{}", number);
                }
            }
        }

        #[test]
        fn an_odd_integer_beyond_the_safe_range_is_not_a_double(half in (1_u64 << 52)..(1 << 53)) {
            let number = format!("{}.0", 2 * half + 1);
            prop_assert!(!is_printed_double(&number), "{}", number);
        }

        #[test]
        fn long_decimals_are_quoted(number in r"-?[1-9][0-9]{0,9}\.[0-9]{18,30}[1-9]") {
            let json = format!("[{number}, 1]");
            prop_assert_eq!(protect_digits(&json).0, format!("[\"{number}\", 1]"));
        }

        #[test]
        fn only_nul_is_replaced(text in r"(\\|u0000|ud800|\x00|\x01|é){0,12}") {
            let stored: String = serde_json::from_str(&make_storable(serde_json::json!(text).to_string())).unwrap();
            prop_assert_eq!(stored, text.replace('\0', "\u{fffd}"));
        }
    }
}
