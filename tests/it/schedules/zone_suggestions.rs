//! The suggestion for an unknown time zone is the intended zone, or absent.

use std::collections::{BTreeMap, BTreeSet};

use chrono_tz::TZ_VARIANTS;
use pgjobd::domain::schedule::parse_timezone;

use super::parse_time;

fn list_suggestions(name: &str) -> Vec<String> {
    let error = parse_timezone(name).unwrap_err().to_string();
    let suggestions = error.split_once("did you mean ").map_or("", |(_, suggestions)| suggestions);
    suggestions.split('"').skip(1).step_by(2).map(str::to_owned).collect()
}

#[test]
fn abbreviations_and_typos_suggest_intended_zones() {
    for (name, expected) in [
        ("CEST", &["Europe/Berlin"][..]),
        (" europe/cest", &["Europe/Berlin"]),
        ("WEST", &["Europe/Lisbon"]),
        ("PDT", &["America/Los_Angeles"]),
        ("PST", &["America/Los_Angeles", "Asia/Manila"]),
        ("IST", &["Asia/Kolkata", "Europe/Dublin", "Asia/Jerusalem"]),
        ("Oslo", &["Europe/Oslo"]),
        ("Tokio", &["Asia/Tokyo"]),
        ("Europe/Rom", &["Europe/Rome"]),
        ("Europe-Berlin", &["Europe/Berlin"]),
        ("Europe/New York", &["America/New_York"]),
    ] {
        assert_eq!(list_suggestions(name), expected, "{name}");
    }
}

#[test]
fn name_similar_to_unrelated_zone_has_no_suggestion() {
    for name in ["MESZ", "SGT", "East", "Pacific Time", "Asia/Mumbai", "Asia/Delhi", "Asia/Beijing", "GMT+2", "", "/"] {
        assert_eq!(list_suggestions(name), [""; 0], "{name}");
    }
}

#[test]
fn every_zone_suggested_for_an_abbreviation_uses_it() {
    let mut zones_by_abbreviation: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for zone in TZ_VARIANTS {
        for instant in [parse_time("2027-01-15T00:00:00Z"), parse_time("2027-07-15T00:00:00Z")] {
            let abbreviation = instant.with_timezone(&zone).format("%Z").to_string();
            zones_by_abbreviation.entry(abbreviation).or_default().insert(zone.name().to_owned());
        }
    }
    zones_by_abbreviation.retain(|abbreviation, _| parse_timezone(abbreviation).is_err());
    assert!(zones_by_abbreviation.len() > 40);
    for (abbreviation, zones) in zones_by_abbreviation {
        let suggestions = list_suggestions(&abbreviation);
        assert!(suggestions.iter().all(|zone| zones.contains(zone)), "{abbreviation}: {suggestions:?}");
    }
}
