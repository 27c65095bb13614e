//! The messages between the daemon and a script process, which are sent as length-prefixed `postcard` frames.
//!
//! The daemon sends a [`Batch`], and the process sends [`Message`]s until each of its runs is `Done` or `Returned`. The
//! runs of a classic script execute one at a time and in order. After `Request::LoadModules`, the process executes only
//! that module, and its runs interleave.
//!
//! A process may buffer the events of classic runs that made no call, to save system calls. If the process crashes,
//! those runs had no effect, so the daemon can execute them again one by one to find the cause.

use serde::{Deserialize, Serialize};

pub use crate::domain::attempt::Level;

/// JSON text.
pub type Json = String;

/// Identifies a run among those that one process executes concurrently.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunKey(pub u32);

/// Identifies a call among those of one process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub u32);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Batch(Batch),
    /// The source that `Event::Load` asked for.
    Source(Source),
    /// Compiles a source without executing it. The reply is `Event::Analyzed`.
    Analyze(Source),
    /// Evaluates the first module, which imports the others, as a run with the default key.
    LoadModules(Vec<Module>),
    Reply(CallId, Result<Answer, CallError>),
    /// Ends a run of a module. Its `Event::Done` confirms that its code has stopped.
    Abort(RunKey),
}

/// Runs of one job and one version of its text.
#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    pub source_id: i64,
    pub job_name: Option<String>,
    /// For the children of a map: the params of the run that mapped.
    pub map_params: Option<Json>,
    /// Whether a run's return value is rows, which it sends with `Call::Emit`.
    pub is_dataset: bool,
    pub runs: Vec<Run>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// Identifies an immutable text.
    pub id: i64,
    /// The text resource's name, for errors and stack traces.
    pub name: String,
    pub text: String,
    pub is_typescript: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Module {
    pub source: Source,
    /// For each import specifier that names a resource, the index of its module in `Request::LoadModules`.
    pub imports: Vec<(String, usize)>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Analysis {
    pub is_module: bool,
    /// The specifiers of `import` and `export … from`, all of which are relative.
    pub static_imports: Vec<String>,
    /// The relative specifiers that are string literals in `import(…)`.
    pub dynamic_imports: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub key: RunKey,
    pub id: i64,
    pub attempt: i32,
    /// Microseconds since the Unix epoch.
    pub scheduled_micros: i64,
    /// The run's params or, for a map's child, its item.
    pub params: Json,
    pub checkpoint: Option<Json>,
    pub step: Step,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// `entry(params)`, or `entry(item, map_params)` for a map's child. `None` is `run`.
    Start { entry: Option<String> },
    /// `function(params)`. Only `job.resume` counts as a returned value.
    OnMapped { function: String },
    /// `function(results, params)`, where `results` is an iterable that pages through `Call::Results`.
    Reduce { function: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    /// The default key, if `event` concerns the whole process.
    pub run_key: RunKey,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The process does not have the batch's text, and waits for `Request::Source`.
    Load,
    /// The error is a syntax error or an unsupported import, with its location.
    Analyzed(Result<Analysis, String>),
    Log {
        level: Level,
        message: String,
    },
    /// The number of log lines beyond the limit. Precedes `Done`.
    LogsDropped(u64),
    Progress {
        percent: Option<f64>,
        message: Option<String>,
    },
    Call(CallId, Call),
    /// The script no longer awaits the reply to this `Call::Fetch`.
    CancelCall(CallId),
    Done {
        outcome: Outcome,
        micros: u64,
    },
    /// `BATCH_START_TIMEOUT` has passed, so this number of runs at the end of the batch will not be started.
    Returned(usize),
    /// Each run of a module's batch has been returned, or has executed up to its first `await`, which took this long.
    BatchStarted {
        micros: u64,
    },
    /// A module's code has used this much processor time without returning to the event loop.
    Stalled {
        cpu_millis: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// `None` for `undefined`.
    Succeeded(Option<Json>),
    /// `result` is the value of a `{success: false}` return.
    Failed { error: String, result: Option<Json> },
    /// `job.resume(state)`.
    Resume(Json),
    /// `job.map(...)`. Its items have been passed with `Call::MapItems` or `Call::MapQuery`.
    Map(MapOptions),
    /// The run of a module was among those in `Event::Returned`. Only the daemon constructs this.
    NotStarted,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MapOptions {
    pub map: String,
    /// `None` if the text has no such function.
    pub on_mapped: Option<String>,
    pub reduce: Option<String>,
    pub concurrency: Option<i32>,
    pub retries: Option<i32>,
    pub continue_on_error: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// `db.query`: returns an array of row objects.
    Query {
        sql: String,
        args: Vec<Arg>,
    },
    /// `db.execute`: returns a count.
    Execute {
        sql: String,
        args: Vec<Arg>,
    },
    /// `db.transaction`, which may nest.
    Begin,
    Commit,
    Rollback,
    /// `require`: returns `Answer::Source`.
    Require {
        name: String,
    },
    Sleep {
        millis: u64,
    },
    /// `job.submit`: returns the id. `options` has the named arguments of SQL's `submit`.
    Submit {
        job: String,
        params: Json,
        options: Json,
    },
    /// `job.wait`: returns `{state, result, error}`.
    Wait {
        run: i64,
        timeout_millis: Option<u64>,
    },
    Audit {
        message: String,
        data: Option<Json>,
    },
    /// `job.secret`: returns a string.
    Secret {
        name: String,
    },
    /// `fetch`: returns `Answer::Response`.
    Fetch(FetchRequest),
    /// `job.save`.
    Save {
        state: Json,
    },
    /// The next of `job.emit`'s rows, as an array.
    Emit {
        rows: Json,
    },
    /// The next of a map's items, as an array.
    MapItems {
        items: Json,
    },
    /// A map's items as a query.
    MapQuery {
        sql: String,
        args: Vec<Arg>,
    },
    /// Returns an array of the children's results from item `from` (0 is the first) on, empty at the end.
    Results {
        from: i64,
    },
    /// `job.source`: returns the array of rows with this number (1 is the first), or null after the last.
    Source {
        name: String,
        number: i32,
    },
    /// `job.upstream`: returns that job's result.
    Upstream {
        name: String,
    },
}

/// A value for a `$n`, in PostgreSQL's text form.
#[derive(Debug, Serialize, Deserialize)]
pub enum Arg {
    Null,
    Text(String),
    /// A JavaScript array, which is JSON or a PostgreSQL array depending on the type that the statement expects.
    Array {
        json: Json,
        literal: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FetchRequest {
    pub url: String,
    pub method: String,
    pub headers: Vec<(String, String)>,
    pub body: Option<Vec<u8>>,
    /// `follow`, `manual` or `error`.
    pub redirect: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FetchResponse {
    pub url: String,
    pub redirected: bool,
    pub status: u16,
    pub status_text: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Nothing,
    Json(Json),
    Source(Source),
    Response(FetchResponse),
}

/// Becomes an `Error` thrown at the call.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallError {
    pub message: String,
    /// The SQLSTATE, as the error's `code`.
    pub code: Option<String>,
}
