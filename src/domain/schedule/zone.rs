//! Parses time zone names from user input, and suggests corrections.

use std::collections::HashMap;
use std::sync::LazyLock;

use chrono::{TimeZone, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};

use super::error::ScheduleError;

/// The zones that are suggested for the abbreviations that they use: one for each region with its own rules.
#[rustfmt::skip]
const REPRESENTATIVE_ZONES: [Tz; 33] = [
    Tz::Europe__Berlin, Tz::Europe__London, Tz::Europe__Lisbon, Tz::Europe__Athens, Tz::Europe__Moscow,
    Tz::America__New_York, Tz::America__Chicago, Tz::America__Denver, Tz::America__Los_Angeles, Tz::America__Anchorage,
    Tz::America__Halifax, Tz::America__Puerto_Rico, Tz::America__St_Johns, Tz::America__Mexico_City,
    Tz::Asia__Kolkata, Tz::Europe__Dublin, Tz::Asia__Jerusalem, Tz::Asia__Karachi, Tz::Asia__Jakarta, Tz::Asia__Shanghai,
    Tz::Asia__Hong_Kong, Tz::Asia__Manila, Tz::Asia__Seoul, Tz::Asia__Tokyo,
    Tz::Australia__Sydney, Tz::Australia__Brisbane, Tz::Australia__Adelaide, Tz::Australia__Perth, Tz::Pacific__Auckland,
    Tz::Africa__Lagos, Tz::Africa__Maputo, Tz::Africa__Nairobi, Tz::Africa__Johannesburg,
];
/// The year in which the abbreviations of `REPRESENTATIVE_ZONES` are looked up.
const ABBREVIATION_YEAR: i32 = 2025;
/// The last components of names such as `Brazil/West`, which identify no location by themselves.
const COMPASS_POINTS: [&str; 4] = ["north", "east", "south", "west"];

static ZONES_BY_NORMALIZED_NAME: LazyLock<HashMap<String, Tz>> =
    LazyLock::new(|| TZ_VARIANTS.iter().map(|zone| (normalize_zone_name(zone.name()), *zone)).collect());

/// Looks up an IANA name, ignoring case and spaces: `america/new york` is `America/New_York`.
pub fn parse_timezone(name: &str) -> Result<Tz, ScheduleError> {
    name.parse().ok().or_else(|| ZONES_BY_NORMALIZED_NAME.get(&normalize_zone_name(name)).copied()).ok_or_else(|| {
        let suggestions: Vec<String> = suggest_zones(name).iter().map(|zone| format!("{zone:?}")).collect();
        let hint = match suggestions.is_empty() {
            true => r#"use an IANA name such as "Europe/Berlin" or "UTC""#.to_owned(),
            false => format!("did you mean {}?", suggestions.join(" or ")),
        };
        ScheduleError(format!("unknown timezone {name:?}; {hint}"))
    })
}

fn normalize_zone_name(name: &str) -> String {
    name.chars().filter(|c| !c.is_whitespace() && *c != '_').map(|c| c.to_ascii_lowercase()).collect()
}

fn suggest_zones(name: &str) -> Vec<&'static str> {
    // `Etc/GMT+2` is two hours behind UTC, so the nearest name to an offset would mislead. Edit distance is quadratic.
    if name.contains(|c: char| c.is_ascii_digit()) || name.len() > 100 {
        return Vec::new();
    }
    let zones = REPRESENTATIVE_ZONES.iter().filter(|zone| uses_abbreviation(**zone, get_city(name).trim()));
    let zones: Vec<&str> = zones.map(|zone| zone.name()).collect();
    if zones.is_empty() { find_misspelled_zone(name).into_iter().collect() } else { zones }
}

fn uses_abbreviation(zone: Tz, abbreviation: &str) -> bool {
    let instants = [1, 7].map(|month| Utc.with_ymd_and_hms(ABBREVIATION_YEAR, month, 15, 0, 0, 0).unwrap());
    instants
        .iter()
        .any(|instant| instant.with_timezone(&zone).format("%Z").to_string().eq_ignore_ascii_case(abbreviation))
}

/// Matches by city, so that a missing or wrong continent still finds the zone. The maximum edit distance is low,
/// because a similar name usually has another offset: Mumbai and Dubai differ by two edits.
fn find_misspelled_zone(name: &str) -> Option<&'static str> {
    let normalize = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphabetic(), "");
    let (input_name, input_city) = (normalize(name), normalize(get_city(name)));
    let max_city_distance = match input_city.chars().count() {
        0..=4 => 0,
        5..=8 => 1,
        _ => 2,
    };
    let zones = TZ_VARIANTS.iter().map(|zone| zone.name());
    let zones = zones.filter(|zone| zone.contains('/') && !zone.contains(|c: char| c.is_ascii_digit()));
    let candidates = zones.filter_map(|zone| {
        let zone_city = normalize(get_city(zone));
        let name_distance = strsim::osa_distance(&input_name, &normalize(zone));
        let city_distance = strsim::osa_distance(&input_city, &zone_city);
        let city_matches = city_distance <= max_city_distance && !COMPASS_POINTS.contains(&zone_city.as_str());
        (city_matches || name_distance <= 1).then_some((city_distance.min(name_distance), name_distance, zone))
    });
    candidates.min().map(|(_, _, zone)| zone)
}

fn get_city(zone: &str) -> &str {
    zone.rsplit_once('/').map_or(zone, |(_, city)| city)
}
