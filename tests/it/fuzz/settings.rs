//! Fuzzing of the connection string parser. No connection is opened.

use pgjobd::postgres::config::settings::Settings;

use super::fuzz_parser;

#[test]
fn connection_string_errors_never_contain_password() {
    let corpus = [
        "postgres://shop:hunter2@db1.invalid:5433,[::1]:5434/shop?sslmode=verify-full&sslrootcert=system",
        "postgresql://shop@/shop?host=%2Fsockets&password=hunter2&connect_timeout=3&options=-c%20work_mem%3D1MB",
        r"host=a.invalid,b.invalid hostaddr=127.0.0.1,::1 port=1,2 user=shop password='hunter2\' x' keepalives_idle = 9",
        "service=shop password=hunter2 target_session_attrs=primary tcp_user_timeout=0",
    ];
    let dictionary =
        ["@", ":", "/", "://", "?", "&", "=", "%", "%00", "%ff", "%c3", "[", "]", ",", "'", " ", "password="];
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("pg_service.conf"), "[shop]\nhost=db.invalid\n").unwrap();
    let variables = [("PGSYSCONFDIR".to_owned(), directory.path().to_str().unwrap().to_owned())];
    fuzz_parser(&corpus, &dictionary, |text| {
        let parse_settings = |text: &str| {
            let settings = Settings::with_environment(Some(text), variables.clone());
            settings.map(|settings| settings.to_string()).map_err(|error| format!("{error:#}"))
        };
        let result = parse_settings(text);
        if let Err(error) = &result {
            assert!(!error.contains("hunter2"), "{error}");
        }
        assert_eq!(parse_settings(&format!("\u{feff}{text}\r\n")), result);
        result.is_ok()
    });
}
