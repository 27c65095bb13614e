//! Mutation fuzzing of the parsers. `FUZZ_CASES` sets the number of inputs per test, and `FUZZ_SEED` selects them.

mod modules;
mod schedules;
mod settings;
mod statements;

use std::cell::{Cell, RefCell};
use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

/// Whitespace, Unicode, quotes and integer boundaries, which are edge cases for every parser.
#[rustfmt::skip]
const EDGE_CASE_TOKENS: &[&str] = &[
    " ", "\t", "\n", "\r", "\r\n", "\u{b}", "\u{c}", "\0", "\u{a0}", "\u{85}", "\u{feff}", "\u{2028}", "é", "ß", "İ", "٣", "😀",
    "\\", "'", "\"", "-", "+", ".", ",", "0", "1", "7", "00", "255", "256", "2147483647", "2147483648", "4294967296",
    "9223372036854775807", "99999999999999999999",
];

/// Replaces about `byte_count` bytes of an input, from `start`.
#[derive(Clone, Debug)]
struct Mutation {
    start: Index,
    byte_count: usize,
    replacement: Replacement,
}

#[derive(Clone, Debug)]
enum Replacement {
    Literal(String),
    /// The replaced range, repeated this many times.
    Repetition(usize),
}

fn read_env_number(name: &str, default: u32) -> u32 {
    std::env::var(name)
        .map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number, got {value:?}")))
}

/// Calls `check_input` with each entry of `corpus`, and then with mutations that insert tokens from `dictionary`.
/// `check_input` asserts the parser's invariants, and returns whether the parser accepted the input.
fn fuzz_parser(corpus: &[&str], dictionary: &[&str], mut check_input: impl FnMut(&str) -> bool) {
    for input in corpus {
        assert!(check_input(input), "corpus entry {input:?} was rejected");
    }
    let (case_count, seed) = (read_env_number("FUZZ_CASES", 2_000), read_env_number("FUZZ_SEED", 1));
    let mut runner = TestRunner::new(ProptestConfig {
        cases: case_count,
        rng_seed: RngSeed::Fixed(seed.into()),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let (check_input, accepted_count) = (RefCell::new(check_input), Cell::new(0));
    let result = runner.run(&generate_inputs(corpus, dictionary), |input| {
        accepted_count.update(|count| count + u32::from(check_input.borrow_mut()(&input)));
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("with FUZZ_SEED={seed}: {error}"));
    let accepted_count = accepted_count.get();
    println!("{accepted_count} of {case_count} inputs were accepted");
    assert!(
        accepted_count > case_count / 100 && accepted_count < case_count,
        "expected over 1% but not all of {case_count} inputs to be accepted, got {accepted_count}"
    );
}

fn generate_inputs(corpus: &[&str], dictionary: &[&str]) -> impl Strategy<Value = String> + use<> {
    let select_string = |values: &[&str]| select(values.iter().map(ToString::to_string).collect::<Vec<_>>());
    let corpus_fragment = (select_string(corpus), any::<Index>(), 0..=24usize)
        .prop_map(|(entry, start, byte_count)| entry[get_char_range(&entry, start, byte_count)].to_owned());
    let literal = prop_oneof![
        2 => Just(String::new()),
        6 => select_string(dictionary),
        3 => select_string(EDGE_CASE_TOKENS),
        1 => "[ -~]",
        3 => corpus_fragment,
    ];
    let replacement = prop_oneof![
        15 => literal.prop_map(Replacement::Literal),
        1 => select(&[2, 3, 600]).prop_map(Replacement::Repetition),
    ];
    let byte_count = select(&[0usize, 0, 1, 2, 8]).prop_flat_map(|max_bytes| 0..=max_bytes);
    let mutation = (any::<Index>(), byte_count, replacement)
        .prop_map(|(start, byte_count, replacement)| Mutation { start, byte_count, replacement })
        .boxed();
    let mutations = prop_oneof![
        4 => prop::collection::vec(mutation.clone(), 1..=2),
        2 => prop::collection::vec(mutation, 3..=6),
    ];
    (select_string(corpus), mutations).prop_map(|(input, mutations)| mutations.into_iter().fold(input, apply_mutation))
}

/// Returns the range of `byte_count` bytes from `start`, adjusted to the character boundaries of `text`.
fn get_char_range(text: &str, start: Index, byte_count: usize) -> Range<usize> {
    let start = text.floor_char_boundary(start.index(text.len() + 1));
    start..text.ceil_char_boundary(start + byte_count)
}

fn apply_mutation(mut input: String, mutation: Mutation) -> String {
    let range = get_char_range(&input, mutation.start, mutation.byte_count);
    let replacement = match mutation.replacement {
        Replacement::Literal(text) => text,
        Replacement::Repetition(count) => input[range.clone()].repeat(count),
    };
    input.replace_range(range, &replacement);
    input
}
