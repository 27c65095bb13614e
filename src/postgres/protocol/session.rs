//! [`JobConnection`]: a connection that is logged in as a run's role, and is reset to its initial state after every
//! run.

use std::time::{Duration, Instant};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::backend_process::{BackendProcess, READ_TIMEOUT};
use super::login_state::{LOGIN_STATE_SQL, LoginState};
use super::reset::{RESET_STATEMENTS, ResetSelectList};
use super::wire_client::{Reply, WireClient};
use crate::postgres::config::settings::Settings;
use crate::postgres::connect::{self, Canceller};
use crate::postgres::connector::NodeConnector;
use crate::postgres::error::Error;
use crate::postgres::pooler;

/// Reads a new session's properties, among them the `search_path` for jobs: the role's own, without the entries that
/// resolve to the schema `pgjobd`. Also defines pgjobd's custom settings, so that they read the same on a new
/// connection as on a reused one.
const SESSION_PROPERTIES_SQL: &str = r#"
    select pg_catalog.pg_backend_pid(), coalesce(pg_catalog.string_agg(entry, ', ' order by n), ''),
           (select pg_catalog.pg_get_userbyid(relowner) = session_user
            from pg_catalog.pg_class c join pg_catalog.pg_namespace s on s.oid = c.relnamespace
            where nspname = 'pgjobd' and relname = '_schema'),
           pg_catalog.version() !~* 'windows|visual c|mingw'
               and (pg_catalog.version() ~* 'linux' or pg_catalog.current_setting('server_version_num')::integer >= 150000),
           extract(epoch from pg_catalog.clock_timestamp()),
           pg_catalog.current_setting('timezone'), pg_catalog.current_setting('standard_conforming_strings'),
           pg_catalog.set_config('pgjobd.run', '', true), pg_catalog.set_config('pgjobd.params', '', true)
    from pg_catalog.regexp_matches(pg_catalog.current_setting('search_path'), '(?:"[^"]*"|[^,[:space:]"])+', 'g')
        with ordinality found (entries, n), pg_catalog.unnest(entries) entry
    where pg_catalog.lower(entry) not in ('pgjobd', '"pgjobd"') and (entry not in ('"$user"', '$user') or session_user <> 'pgjobd')"#;

/// After `READ_TIMEOUT` without a reply, a second connection checks whether the backend is active. The interval between
/// these checks then doubles, up to this maximum.
const MAX_LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// How long to wait for a reply that was in transit while the backend was found idle.
const IN_TRANSIT_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long `abort` waits for a canceled statement to end.
const ABORT_TIMEOUT: Duration = Duration::from_millis(400);
/// Bounds the memory that a backend's caches accumulate.
const MAX_LIFETIME: Duration = Duration::from_secs(3_600);
/// The lifetime of a connection that may block a login or DROP DATABASE, which waits five seconds for it to close.
const SHORT_LIFETIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct StatementDescription {
    pub parameter_types: Vec<u32>,
    pub column_names: Vec<String>,
}

pub struct JobConnection {
    wire: WireClient,
    canceller: Canceller,
    /// Set by `initialize`.
    backend: Option<BackendProcess>,
    reset_select_list: ResetSelectList,
    /// `None` if the role may not read the catalogs that the login state is derived from.
    login_state: Option<LoginState>,
    /// When `login_state` was last known to be current.
    validated_at: Instant,
    /// Whether the session had a temporary schema at the last reset.
    has_temp_schema: bool,
    /// No statement has been queued since the last successful reset.
    is_reset: bool,
    /// The connection must not be used for another run.
    must_discard: bool,
    /// The number of statements of a queued reset that have not completed.
    pending_reset_count: usize,
    /// The number of statements from `queue_setup_statements` that have not completed.
    pending_setup_count: usize,
    /// The total number of statements that `push_statement` has queued.
    queued_statement_count: usize,
    /// No run starts on the connection after this time.
    expires_at: Instant,
    /// See `Settings::with_pinned_backend`.
    pins_backend: bool,
    invalidation_token: CancellationToken,
}

impl JobConnection {
    pub async fn open(connector: &NodeConnector, role: &str, database: Option<&str>) -> Result<JobConnection, Error> {
        let login = connector.settings.with_login(role, database);
        let invalidation_token = connector.get_invalidation_token();
        let (stream, canceller) = connect::open_raw_stream(&login).await?;
        let mut session = JobConnection {
            wire: WireClient::new(stream),
            canceller,
            backend: None,
            reset_select_list: ResetSelectList::default(),
            login_state: None,
            validated_at: Instant::now(),
            has_temp_schema: false,
            is_reset: true,
            must_discard: false,
            pending_reset_count: 0,
            pending_setup_count: 0,
            queued_statement_count: 0,
            expires_at: Instant::now() + MAX_LIFETIME,
            pins_backend: login.pins_backend,
            invalidation_token,
        };
        let initialization = session.initialize(connector, login, role, database.is_some());
        match timeout(READ_TIMEOUT, initialization).await {
            Ok(Ok(())) => Ok(session),
            Ok(Err(error)) => Err(Error::Unavailable(error.to_string())),
            Err(_) => Err(Error::Unavailable(format!("session initialization timed out after {READ_TIMEOUT:?}"))),
        }
    }

    /// Reads the login state and the session's initial settings, and runs the first reset.
    async fn initialize(
        &mut self,
        connector: &NodeConnector,
        login: Settings,
        role: &str,
        is_other_database: bool,
    ) -> Result<(), Error> {
        self.login_state = self.read_login_state().await?;
        if is_other_database || self.login_state.as_ref().is_none_or(|state| state.has_connection_limit) {
            self.shorten_lifetime();
        }
        if self.pins_backend {
            self.query_last_row("begin", &[]).await?;
        }
        let row = self.query_last_row(SESSION_PROPERTIES_SQL, &[]).await?;
        let [pid, search_path, owns_schema, supports_client_check, observed_at, time_zone, conforming_strings] =
            std::array::from_fn(|index| row[index].clone().unwrap_or_default());
        // tokio-postgres has consumed the ParameterStatus messages of the login.
        self.wire.parameters.insert("TimeZone".into(), time_zone);
        self.wire.parameters.insert("standard_conforming_strings".into(), conforming_strings);
        let is_daemon_role = owns_schema == "t" || role == connector.settings.user();
        // At this interval the server checks that the client is connected, and aborts the statement if it is not.
        let check_interval_millis = if supports_client_check == "t" { 500 } else { 0 };
        let application_name = connector.application_name.clone();
        self.backend = Some(BackendProcess { login, application_name, pid, observed_at });
        let dblink_function = self.login_state.as_ref().and_then(|state| state.dblink_function.as_deref());
        self.reset_select_list = ResetSelectList::new(
            &search_path,
            &connector.application_name,
            !is_daemon_role,
            check_interval_millis,
            dblink_function,
        );
        self.reset().await
    }

    async fn read_login_state(&mut self) -> Result<Option<LoginState>, Error> {
        let was_reset = self.is_reset;
        let row = self.query_last_row(LOGIN_STATE_SQL, &[]).await;
        // The query changes nothing. The first reset of a new connection is forced by `SESSION_PROPERTIES_SQL`.
        self.is_reset = was_reset;
        match row {
            Err(error) if self.must_discard => Err(error),
            row => Ok(row.ok().and_then(LoginState::from_row)),
        }
    }

    /// Returns whether a new login would be accepted and start with the same settings. Queries the server, unless the
    /// login state was last validated at or after `not_before`.
    pub async fn validate(&mut self, not_before: Instant) -> bool {
        if self.validated_at < not_before {
            self.validated_at = Instant::now();
            let current_state = timeout(VALIDATION_TIMEOUT, self.read_login_state()).await;
            self.must_discard |= !matches!(current_state, Ok(Ok(state)) if state == self.login_state);
        }
        !self.must_discard
    }

    pub(in crate::postgres) fn get_validation_time(&self) -> Instant {
        self.validated_at
    }

    pub(in crate::postgres) fn get_login_state(&self) -> Option<&LoginState> {
        self.login_state.as_ref()
    }

    /// Limits the connection's remaining use to [`SHORT_LIFETIME`].
    pub(in crate::postgres) fn shorten_lifetime(&mut self) {
        self.expires_at = self.expires_at.min(Instant::now() + SHORT_LIFETIME);
    }

    /// Returns whether an earlier run has created a temporary object on this connection.
    pub fn has_temp_schema(&self) -> bool {
        self.has_temp_schema
    }

    /// Returns a setting that the server reports, as of the last `Reply::Ready`.
    pub fn get_parameter(&self, name: &str) -> &str {
        self.wire.parameters.get(name).map_or("", String::as_str)
    }

    /// Queues a statement whose rows are returned in text format.
    pub fn push_statement(&mut self, sql: &str, args: &[Option<&str>]) -> Result<(), Error> {
        self.queued_statement_count += 1;
        let sql = if self.pins_backend { pooler::chain_transaction(sql) } else { sql };
        self.queue_messages(|wire| wire.push_statement(sql, args))
    }

    /// Queues a Parse and a Describe. Their last reply is `Reply::Columns`; no `Reply::Complete` follows.
    pub fn push_describe(&mut self, sql: &str) -> Result<(), Error> {
        self.queue_messages(|wire| wire.push_describe(sql))
    }

    /// Queues the execution of the statement last described. `binary_flags` has an element for each column, or none.
    pub fn push_described(&mut self, args: &[Option<&str>], binary_flags: &[bool]) -> Result<(), Error> {
        self.queue_messages(|wire| wire.push_described(args, binary_flags))
    }

    /// Like `push_statement`, but preserves the statement last described.
    pub fn push_preserving_described(&mut self, sql: &str, args: &[Option<&str>]) -> Result<(), Error> {
        self.queue_messages(|wire| wire.push_preserving_described(sql, args))
    }

    fn queue_messages(&mut self, write: impl FnOnce(&mut WireClient) -> std::io::Result<()>) -> Result<(), Error> {
        self.is_reset = false;
        let write_result = write(&mut self.wire);
        self.must_discard |= write_result.is_err();
        Ok(write_result?)
    }

    /// Requests the pending replies without ending the pipeline segment. A `Reply::Failed` ends the segment, and
    /// `Reply::Ready` follows.
    pub fn flush(&mut self) {
        self.wire.flush();
    }

    /// Ends a pipeline segment, in which the server skips the statements after an error. Its last reply is
    /// `Reply::Ready`.
    pub fn sync(&mut self) {
        self.wire.sync();
    }

    /// Calls `push_statements` to queue internal statements at the start of the next segment, which saves a round trip.
    /// Their replies are discarded. If one fails, the rest of the segment is skipped and the connection counts as lost.
    pub fn queue_setup_statements(
        &mut self,
        push_statements: impl FnOnce(&mut JobConnection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let previous_count = self.queued_statement_count;
        push_statements(self)?;
        self.pending_setup_count += self.queued_statement_count - previous_count;
        Ok(())
    }

    /// Sets the row size limit until all pending replies have arrived. A longer row is reported as
    /// `Reply::OversizedRow` and is not buffered.
    pub fn set_max_row_bytes(&mut self, max_bytes: usize) {
        self.wire.set_max_row_bytes(max_bytes);
    }

    pub fn in_transaction(&self) -> bool {
        self.wire.in_transaction()
    }

    /// Returns whether replies are pending, so that the server may be executing a statement.
    pub fn is_busy(&self) -> bool {
        self.wire.count_pending_segments() > 0
    }

    /// Sends a cancel request for the current statement, and marks the connection for discard.
    pub async fn cancel_statement(&mut self) {
        self.must_discard = true;
        let _ = self.canceller.cancel().await;
    }

    /// Marks the connection to be closed after this run.
    pub fn mark_for_discard(&mut self) {
        self.must_discard = true;
    }

    /// Returns the next reply. Cancel-safe. An error means that the connection is lost.
    pub async fn read_reply(&mut self) -> Result<Reply, Error> {
        let mut read_timeout = READ_TIMEOUT;
        let mut is_backend_idle = false;
        loop {
            match timeout(read_timeout, self.wire.read_reply()).await {
                Ok(Ok(Reply::Failed(error))) if self.pending_setup_count > 0 => {
                    self.must_discard = true;
                    return Err(Error::ConnectionLost(error.to_string()));
                }
                Ok(Ok(reply)) if self.pending_setup_count > 0 => {
                    self.pending_setup_count -= usize::from(matches!(reply, Reply::Complete(_)))
                }
                Ok(reply) => {
                    self.must_discard |= reply.is_err();
                    return reply;
                }
                // The backend was idle, and no reply that was in transit during that check has arrived since.
                Err(_) if is_backend_idle => {
                    self.must_discard = true;
                    return Err(Error::ConnectionLost(
                        "no reply arrived, and the backend is idle or has exited".into(),
                    ));
                }
                Err(_) => {
                    is_backend_idle = match &self.backend {
                        Some(backend) => timeout(READ_TIMEOUT, backend.is_idle()).await.unwrap_or(false),
                        None => false,
                    };
                    read_timeout = if is_backend_idle {
                        IN_TRANSIT_REPLY_TIMEOUT
                    } else {
                        MAX_LIVENESS_CHECK_INTERVAL.min(read_timeout * 2)
                    };
                }
            }
        }
    }

    /// Ends the segment, reads its replies, and returns its last row.
    pub async fn finish_segment(&mut self) -> Result<Vec<Option<String>>, Error> {
        self.sync();
        let mut result = Ok(Vec::new());
        loop {
            match self.read_reply().await? {
                Reply::Row(row) => result = Ok(row.iter_text().map(|value| value.map(str::to_owned)).collect()),
                Reply::Failed(error) => result = Err(error),
                Reply::Ready => return result,
                _ => {}
            }
        }
    }

    /// Runs one statement, and returns its last row.
    pub async fn query_last_row(&mut self, sql: &str, args: &[Option<&str>]) -> Result<Vec<Option<String>>, Error> {
        self.push_statement(sql, args)?;
        self.finish_segment().await
    }

    /// Parses a statement without executing it.
    pub async fn describe(&mut self, sql: &str) -> Result<StatementDescription, Error> {
        self.push_describe(sql)?;
        self.sync();
        let mut result = Ok(StatementDescription::default());
        loop {
            match (self.read_reply().await?, &mut result) {
                (Reply::Parameters(types), Ok(description)) => description.parameter_types = types,
                (Reply::Columns(Some(columns)), Ok(description)) => {
                    description.column_names = columns.into_iter().map(|(name, _)| name).collect();
                }
                (Reply::Failed(error), _) => result = Err(error),
                (Reply::Ready, _) => return result,
                _ => {}
            }
        }
    }

    /// Queues a reset between two runs of the same job in one segment. The reset's expressions are appended to the
    /// select list of `select`, which is cheaper than a separate statement. Returns the number of statements queued.
    pub fn push_pipelined_reset(&mut self, select: &str, args: &[Option<&str>]) -> Result<usize, Error> {
        // The next run is already sent, so only an error can prevent its execution. UNLISTEN takes effect only at
        // commit.
        let ResetSelectList { side_effects, has_residual_state } = &self.reset_select_list;
        let select = format!(
            "{select}, {side_effects},
             case when {has_residual_state} or exists (select from pg_catalog.pg_listening_channels())
                  then pgjobd._raise_superseded() end"
        );
        self.push_reset_statements(&select, args)
    }

    /// Queues a reset after a COMMIT, to save a round trip. The caller passes its replies to `handle_reset_reply`.
    pub fn push_reset(&mut self) -> Result<(), Error> {
        let ResetSelectList { side_effects, has_residual_state } = &self.reset_select_list;
        let select_sql = format!("select {has_residual_state}, pg_catalog.pg_my_temp_schema() <> 0, {side_effects}");
        self.pending_reset_count = self.push_reset_statements(&select_sql, &[])?;
        Ok(())
    }

    fn push_reset_statements(&mut self, select: &str, args: &[Option<&str>]) -> Result<usize, Error> {
        RESET_STATEMENTS.iter().try_for_each(|sql| self.push_statement(sql, &[]))?;
        self.push_statement(select, args)?;
        Ok(RESET_STATEMENTS.len() + 1)
    }

    pub fn handle_reset_reply(&mut self, reply: &Reply) {
        match reply {
            Reply::Row(row) => {
                let mut flags = row.iter_text().map(|value| value == Some("t"));
                self.must_discard |= flags.next() == Some(true);
                self.has_temp_schema = flags.next() == Some(true);
            }
            Reply::Complete(_) => {
                self.pending_reset_count -= 1;
                self.is_reset = self.pending_reset_count == 0;
            }
            _ => {}
        }
    }

    /// Rolls back any open transaction and resets the session, unless it is already reset or has pending replies.
    pub async fn reset(&mut self) -> Result<(), Error> {
        if self.is_reset || self.is_busy() {
            return Ok(());
        }
        if self.pending_setup_count > 0 {
            self.finish_segment().await?;
        }
        if self.in_transaction() {
            self.query_last_row("rollback", &[]).await?;
        }
        self.push_reset()?;
        self.sync();
        loop {
            match self.read_reply().await? {
                Reply::Ready if self.is_reset => return Ok(()),
                Reply::Ready => break,
                reply => self.handle_reset_reply(&reply),
            }
        }
        self.must_discard = true;
        Err(Error::ConnectionLost("the session reset failed".into()))
    }

    pub fn is_marked_for_discard(&self) -> bool {
        self.must_discard
    }

    /// Returns whether another run may use the connection.
    pub fn is_reusable(&mut self) -> bool {
        let is_idle_and_valid = self.is_reset
            && !self.must_discard
            && self.wire.count_pending_segments() == 0
            && !self.invalidation_token.is_cancelled();
        is_idle_and_valid && Instant::now() < self.expires_at && !self.wire.has_unsolicited_message()
    }

    /// Cancels the current statement, and waits up to `ABORT_TIMEOUT` for it to end. The connection is marked for
    /// discard, so that a late cancel request cannot affect another run. SQL that traps the cancellation ends when the
    /// socket closes.
    pub async fn abort(&mut self) {
        self.must_discard = true;
        let cancel_and_drain = async {
            if self.wire.count_pending_segments() > 0 && self.canceller.cancel().await.is_ok() {
                // An open segment gets no Sync unless it fails, since a Sync would commit its implicit transaction.
                while self.wire.count_pending_segments() > 0 && self.wire.read_reply().await.is_ok() {}
            }
        };
        let _ = timeout(ABORT_TIMEOUT, cancel_and_drain).await;
    }
}

impl Drop for JobConnection {
    fn drop(&mut self) {
        if self.wire.count_pending_segments() == 0 {
            self.wire.send_terminate();
        } else if let (Some(backend), Ok(runtime)) = (self.backend.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(backend.terminate());
        }
    }
}
