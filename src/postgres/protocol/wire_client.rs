//! [`WireClient`]: PostgreSQL's extended query protocol on one connection. Arguments are always in text format.
//!
//! A pipeline segment is the messages up to a Sync, in which the first error skips the remaining statements.
//! tokio-postgres ends every statement with its own Sync, and so cannot send a job's statements, its commit marker and
//! COMMIT as one segment. tokio-postgres also hides the transaction status and the order of notices.
//!
//! No statement stays prepared: parse analysis folds literals under the settings of that moment, and a job may
//! deallocate any named statement.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::{DataRowBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::AsyncWrite;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::postgres::error::Error;
use crate::postgres::transport::Stream;

/// A longer DataRow is discarded as it arrives.
const MAX_ROW_BYTES: usize = 64 << 20;
/// Any other message that is longer is discarded, except that an error or a notice is truncated.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The size of a message's tag and length fields.
const HEADER_BYTES: usize = 5;
const READ_BUFFER_BYTES: usize = 16 << 10;
/// The name of the prepared statement that `push_preserving_described` uses.
const TEMPORARY_STATEMENT_NAME: &str = "pgjobd interposed";

pub enum Reply {
    /// The names and type oids of a described statement's columns, or `None` if it returns no rows.
    Columns(Option<Vec<(String, u32)>>),
    /// The types of a described statement's parameters.
    Parameters(Vec<u32>),
    Row(DataRow),
    /// A row that exceeded the size limit and was discarded.
    OversizedRow,
    /// A statement has completed. The value is the number of rows that it returned or changed.
    Complete(Option<i64>),
    Notice(Notice),
    /// A statement has failed. The server skips the rest of the segment, up to `Ready`.
    Failed(Error),
    Ready,
}

pub struct DataRow(DataRowBody);

impl DataRow {
    pub fn iter_bytes(&self) -> impl Iterator<Item = Option<&[u8]>> {
        self.0.ranges().iterator().map_while(Result::ok).map(|range| range.map(|range| &self.0.buffer()[range]))
    }

    pub fn iter_text(&self) -> impl Iterator<Item = Option<&str>> {
        self.iter_bytes().map(|value| value.map(|bytes| std::str::from_utf8(bytes).unwrap_or("\u{fffd}")))
    }
}

/// The fields of a NoticeResponse or an ErrorResponse, by field type code.
pub struct Notice(Vec<(u8, String)>);

impl Notice {
    /// Parses a message body, which may be truncated.
    fn parse(body: &[u8]) -> Notice {
        let fields = body.split(|byte| *byte == 0).filter_map(<[u8]>::split_first);
        Notice(fields.map(|(field_type, text)| (*field_type, String::from_utf8_lossy(text).into_owned())).collect())
    }

    fn get_field(&self, field_type: u8) -> Option<&str> {
        self.0.iter().find(|(candidate, _)| *candidate == field_type).map(|(_, text)| text.as_str())
    }

    pub fn severity(&self) -> &str {
        self.get_field(b'V').or(self.get_field(b'S')).unwrap_or_default()
    }

    pub fn code(&self) -> &str {
        self.get_field(b'C').unwrap_or("XX000")
    }

    /// Returns the message, followed by its detail and hint.
    pub fn message(&self) -> String {
        self.to_error(None).to_string()
    }

    fn to_error(&self, context: Option<&str>) -> Error {
        let (message, position) = (self.get_field(b'M').unwrap_or_default(), self.get_field(b'P'));
        let detail_fields = [self.get_field(b'D'), self.get_field(b'H'), context];
        Error::from_server_fields(
            self.code(),
            message,
            detail_fields,
            position.and_then(|position| position.parse().ok()),
        )
    }
}

pub(super) struct WireClient {
    stream: Stream,
    read_buffer: BytesMut,
    write_buffer: BytesMut,
    needs_flush: bool,
    /// The number of bytes of an oversized message that remain to be discarded.
    bytes_to_discard: usize,
    max_row_bytes: usize,
    /// The server's ParameterStatus values, which it updates before each `Ready`.
    pub parameters: HashMap<String, String>,
    /// The current segment has been flushed and has no Sync yet.
    is_segment_open: bool,
    /// The number of Syncs whose ReadyForQuery has not arrived.
    pending_sync_count: usize,
    in_transaction: bool,
}

impl WireClient {
    pub fn new(stream: Stream) -> WireClient {
        WireClient {
            stream,
            read_buffer: BytesMut::new(),
            write_buffer: BytesMut::new(),
            needs_flush: false,
            bytes_to_discard: 0,
            max_row_bytes: MAX_ROW_BYTES,
            parameters: HashMap::new(),
            is_segment_open: false,
            pending_sync_count: 0,
            in_transaction: false,
        }
    }

    /// Returns the number of segments whose replies are incomplete.
    pub fn count_pending_segments(&self) -> usize {
        self.pending_sync_count + usize::from(self.is_segment_open)
    }

    /// Returns whether a transaction was open, or had failed, at the last `Ready`.
    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn set_max_row_bytes(&mut self, bytes: usize) {
        self.max_row_bytes = bytes.max(MAX_MESSAGE_BYTES);
    }

    /// Returns whether the server has sent an unsolicited message, which on an idle connection means that it is
    /// closing.
    pub fn has_unsolicited_message(&mut self) -> bool {
        self.poll_reply(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    /// Queues a statement whose rows are returned in text format.
    pub fn push_statement(&mut self, sql: &str, args: &[Option<&str>]) -> io::Result<()> {
        self.push_parse("", sql)?;
        self.push_execute("", args, &[])
    }

    /// Queues a Parse and a Describe, whose replies are `Reply::Parameters` and `Reply::Columns`.
    pub fn push_describe(&mut self, sql: &str) -> io::Result<()> {
        self.push_parse("", sql)?;
        frontend::describe(b'S', "", &mut self.write_buffer)
    }

    /// Queues the execution of the statement last described. `binary_flags` has an element for each column, or none.
    pub fn push_described(&mut self, args: &[Option<&str>], binary_flags: &[bool]) -> io::Result<()> {
        self.push_execute("", args, binary_flags)
    }

    /// Like `push_statement`, but preserves the statement last described.
    pub fn push_preserving_described(&mut self, sql: &str, args: &[Option<&str>]) -> io::Result<()> {
        // If an earlier statement of this name failed, its Close was skipped. Closing an unknown name is not an error.
        frontend::close(b'S', TEMPORARY_STATEMENT_NAME, &mut self.write_buffer)?;
        self.push_parse(TEMPORARY_STATEMENT_NAME, sql)?;
        self.push_execute(TEMPORARY_STATEMENT_NAME, args, &[])?;
        frontend::close(b'S', TEMPORARY_STATEMENT_NAME, &mut self.write_buffer)
    }

    fn push_parse(&mut self, name: &str, sql: &str) -> io::Result<()> {
        if sql.contains('\0') {
            return Err(io::Error::other("a statement contains U+0000"));
        }
        frontend::parse(name, sql, [], &mut self.write_buffer)
    }

    fn push_execute(&mut self, name: &str, args: &[Option<&str>], binary_flags: &[bool]) -> io::Result<()> {
        let write_arg = |arg: &Option<&str>, buffer: &mut BytesMut| {
            buffer.extend_from_slice(arg.unwrap_or_default().as_bytes());
            Ok(if arg.is_some() { IsNull::No } else { IsNull::Yes })
        };
        let result_formats = binary_flags.iter().map(|is_binary| i16::from(*is_binary));
        frontend::bind("", name, [], args, write_arg, result_formats, &mut self.write_buffer)
            .map_err(|_| io::Error::other("a statement has too many arguments, or one that is too long"))?;
        frontend::execute("", 0, &mut self.write_buffer)
    }

    /// Requests the pending replies without ending the segment. After a `Reply::Failed`, a Sync is queued
    /// automatically.
    pub fn flush(&mut self) {
        frontend::flush(&mut self.write_buffer);
        self.is_segment_open = true;
    }

    /// Ends the segment, whose last reply is `Ready`. The output buffer is sent while `read_reply` is polled.
    pub fn sync(&mut self) {
        frontend::sync(&mut self.write_buffer);
        self.is_segment_open = false;
        self.pending_sync_count += 1;
    }

    /// Sends Terminate if that does not block, so that the server logs no unexpected EOF.
    pub fn send_terminate(&mut self) {
        self.write_buffer.clear();
        frontend::terminate(&mut self.write_buffer);
        let _ = self.poll_send(&mut Context::from_waker(Waker::noop()));
    }

    /// Returns the next reply. Cancel-safe. An error means that the connection is lost.
    pub async fn read_reply(&mut self) -> Result<Reply, Error> {
        poll_fn(|context| self.poll_reply(context)).await
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.write_buffer.is_empty() {
            self.needs_flush = true;
            ready!(poll_write_buf(Pin::new(&mut self.stream), context, &mut self.write_buffer))?;
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Writes and reads concurrently, since the server stops reading while its own output is blocked.
    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<Reply, Error>> {
        loop {
            if let Some(reply) = self.decode_reply()? {
                return Poll::Ready(Ok(reply));
            }
            let send_result = self.poll_send(context);
            self.read_buffer.reserve(READ_BUFFER_BYTES);
            // A FATAL message in the receive buffer explains a failed write, so it is read first.
            match (poll_read_buf(pin!(&mut self.stream), context, &mut self.read_buffer), send_result) {
                (Poll::Ready(Ok(1..)), _) => {}
                (Poll::Ready(Ok(0)), _) => {
                    return Poll::Ready(Err(Error::ConnectionLost("the server closed the connection".into())));
                }
                (Poll::Ready(Err(error)), _) | (_, Poll::Ready(Err(error))) => return Poll::Ready(Err(error.into())),
                (Poll::Pending, _) => return Poll::Pending,
            }
        }
    }

    fn decode_reply(&mut self) -> Result<Option<Reply>, Error> {
        loop {
            let discarded_bytes = self.bytes_to_discard.min(self.read_buffer.len());
            self.read_buffer.advance(discarded_bytes);
            self.bytes_to_discard -= discarded_bytes;
            let Some(header) = Header::parse(&self.read_buffer)? else { return Ok(None) };
            let length = header.len() as usize + 1;
            match header.tag() {
                tag @ (b'E' | b'N') => {
                    let Some(body) = self.read_buffer.get(HEADER_BYTES..length.clamp(HEADER_BYTES, MAX_MESSAGE_BYTES))
                    else {
                        return Ok(None);
                    };
                    let notice = Notice::parse(body);
                    self.bytes_to_discard = length;
                    return match (tag, notice.severity()) {
                        (b'N', _) => Ok(Some(Reply::Notice(notice))),
                        (_, "ERROR") => {
                            if self.is_segment_open {
                                self.sync();
                            }
                            Ok(Some(Reply::Failed(notice.to_error(notice.get_field(b'W')))))
                        }
                        _ => match notice.to_error(None) {
                            timeout if timeout.is_session_timeout() => Err(timeout),
                            fatal => Err(Error::ConnectionLost(fatal.to_string())),
                        },
                    };
                }
                b'D' if length > self.max_row_bytes => {
                    self.bytes_to_discard = length;
                    return Ok(Some(Reply::OversizedRow));
                }
                tag if tag != b'D' && length > MAX_MESSAGE_BYTES => {
                    self.bytes_to_discard = length;
                    continue;
                }
                _ => {}
            }
            let Some(message) = Message::parse(&mut self.read_buffer)? else { return Ok(None) };
            if let Some(reply) = self.handle_message(message)? {
                return Ok(Some(reply));
            }
        }
    }

    fn handle_message(&mut self, message: Message) -> Result<Option<Reply>, Error> {
        Ok(Some(match message {
            Message::RowDescription(body) => {
                let columns = body.fields().map(|field| Ok((field.name().to_owned(), field.type_oid())));
                Reply::Columns(Some(columns.collect()?))
            }
            Message::NoData => Reply::Columns(None),
            Message::ParameterDescription(body) => Reply::Parameters(body.parameters().collect()?),
            Message::DataRow(body) => Reply::Row(DataRow(body)),
            Message::CommandComplete(body) => {
                Reply::Complete(body.tag()?.rsplit(' ').next().and_then(|row_count| row_count.parse().ok()))
            }
            Message::EmptyQueryResponse => Reply::Complete(None),
            Message::ReadyForQuery(body) => {
                self.pending_sync_count = self.pending_sync_count.saturating_sub(1);
                self.in_transaction = body.status() != b'I';
                if self.pending_sync_count == 0 {
                    self.max_row_bytes = MAX_ROW_BYTES;
                }
                Reply::Ready
            }
            Message::ParameterStatus(body) => {
                // A value may be invalid UTF-8 if the job has changed `client_encoding`.
                if let (Ok(name), Ok(value)) = (body.name(), body.value()) {
                    self.parameters.insert(name.to_owned(), value.to_owned());
                }
                return Ok(None);
            }
            _ => return Ok(None),
        }))
    }
}
