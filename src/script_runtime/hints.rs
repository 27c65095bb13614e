//! Hints for the errors that V8 raises on code written for Node.js or Nashorn. Depends only on V8's message text.

/// The start of an error, and its hint.
const SYNTAX_HINTS: [(&str, &str); 3] = [
    ("SyntaxError: Unexpected token 'export'", "require cannot load an ES module: import it from a module"),
    ("SyntaxError: Cannot use import statement", "require cannot load an ES module: import it from a module"),
    (
        "SyntaxError: Unexpected identifier 'each'",
        "for each is Nashorn syntax: write for (const x of Object.values(xs))",
    ),
];

/// Undefined globals, and their hint.
const GLOBAL_HINTS: [(&[&str], &str); 7] = [
    (&["db", "job", "logger"], "an ES module receives it in its context: run(params, { db, job, logger })"),
    (&["require"], "an ES module loads other resources with import"),
    (&["Buffer"], "that is Node.js's: use Uint8Array, TextEncoder and TextDecoder"),
    (&["process"], "take settings from params, or from job.secret(name)"),
    (&["load", "loadWithNewGlobal"], "that is a Nashorn function: load a script resource's exports with require(name)"),
    (&["exit", "quit"], "that is a Nashorn function: return from run, or throw an error to fail"),
    (&["com", "org"], "if that is a Java package: there is no Java here, as scripts run in V8"),
];

/// Methods of Java's strings and collections, and the JavaScript equivalent for a receiver `a` and an argument `b`.
const JAVA_METHODS: [(&str, &str); 8] = [
    ("equals", "a === b"),
    ("equalsIgnoreCase", "a.toLowerCase() === b.toLowerCase()"),
    ("compareTo", "a < b ? -1 : a > b ? 1 : 0"),
    ("contains", "a.includes(b)"),
    ("containsKey", "Object.hasOwn(a, b)"),
    ("isEmpty", "a.length === 0"),
    ("length", "a.length"),
    ("size", "a.length"),
];

/// `error` is the thrown value as text, such as `TypeError: name.equals is not a function`.
pub fn find_hint(error: &str) -> Option<String> {
    if let Some(global) = error.strip_prefix("ReferenceError: ").and_then(|it| it.strip_suffix(" is not defined")) {
        return GLOBAL_HINTS.iter().find(|(names, _)| names.contains(&global)).map(|(_, hint)| hint.to_string());
    }
    if let Some(callee) = error.strip_prefix("TypeError: ").and_then(|it| it.strip_suffix(" is not a function")) {
        let (_, method) = callee.rsplit_once('.')?;
        let (_, equivalent) = JAVA_METHODS.iter().find(|(name, _)| *name == method)?;
        return Some(format!("{method}() is a Java method: write {equivalent}"));
    }
    SYNTAX_HINTS.iter().find(|(prefix, _)| error.starts_with(prefix)).map(|(_, hint)| hint.to_string())
}
