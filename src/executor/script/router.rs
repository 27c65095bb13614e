//! Reads a run's events while its calls are in progress.
//!
//! Requests and waits execute concurrently in the background. All other events are handed to the caller in order.

use std::collections::{HashMap, VecDeque};

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, Abortable, BoxFuture};
use futures_util::stream::FuturesUnordered;

use super::backend::CallResult;
use super::channel::RunChannel;
use super::error::{AttemptError, CallFailure};
use super::http_client::HttpClient;
use crate::script_runtime::protocol::{Answer, Call, CallId, Event, FetchRequest, Request};

pub(super) struct EventRouter<'a, C, R> {
    pub channel: &'a mut C,
    http_client: &'a HttpClient,
    /// The error for a request other than GET or HEAD, if those are not allowed.
    unsafe_method_error: Option<&'static str>,
    /// Receives the number of runs at the end of the batch that the process will not start.
    release_last_runs: R,
    ordered_events: VecDeque<Event>,
    background_calls: Option<BackgroundCalls<'a>>,
    pub has_sent_request: bool,
}

type BackgroundCall<'a> = Abortable<BoxFuture<'a, (CallId, CallResult<Answer>)>>;

#[derive(Default)]
struct BackgroundCalls<'a> {
    futures: FuturesUnordered<BackgroundCall<'a>>,
    abort_handles: HashMap<CallId, AbortHandle>,
}

impl<'a, C: RunChannel, R: FnMut(usize)> EventRouter<'a, C, R> {
    pub fn new(
        channel: &'a mut C,
        http_client: &'a HttpClient,
        unsafe_method_error: Option<&'static str>,
        release_last_runs: R,
    ) -> Self {
        EventRouter {
            channel,
            http_client,
            unsafe_method_error,
            release_last_runs,
            ordered_events: VecDeque::new(),
            background_calls: None,
            has_sent_request: false,
        }
    }

    pub async fn read_ordered_event(&mut self) -> Result<Event, AttemptError> {
        loop {
            if let Some(event) = self.ordered_events.pop_front() {
                return Ok(event);
            }
            self.route_next().await?;
        }
    }

    /// Polls `future`, and routes events until it is ready.
    pub async fn route_until<T>(&mut self, mut future: impl Future<Output = T> + Unpin) -> Result<T, AttemptError> {
        loop {
            tokio::select! {
                biased;
                value = &mut future => return Ok(value),
                result = self.route_next() => result?,
            }
        }
    }

    /// Sends the reply to a call, unless `result` aborts the attempt.
    pub fn send_reply(&mut self, call_id: CallId, result: CallResult<Answer>) -> Result<(), AttemptError> {
        let reply = match result {
            Ok(answer) => Ok(answer),
            Err(CallFailure::Throw(error)) => Err(error),
            Err(CallFailure::Abort(abort_reason)) => return Err(AttemptError::Aborted(abort_reason)),
        };
        self.channel.queue_request(Request::Reply(call_id, reply));
        Ok(())
    }

    pub fn start_in_background(&mut self, call_id: CallId, call: impl Future<Output = CallResult<Answer>> + Send + 'a) {
        let (abort_handle, registration) = AbortHandle::new_pair();
        let background_calls = self.background_calls.get_or_insert_default();
        background_calls.abort_handles.insert(call_id, abort_handle);
        background_calls.futures.push(Abortable::new(Box::pin(async move { (call_id, call.await) }), registration));
    }

    /// Handles one event or one finished background call. Cancel-safe.
    async fn route_next(&mut self) -> Result<(), AttemptError> {
        let event = match &mut self.background_calls {
            None => self.channel.read_event().await,
            Some(BackgroundCalls { futures, abort_handles }) => tokio::select! {
                biased;
                event = self.channel.read_event() => event,
                Some(finished_call) = futures.next() => {
                    let Ok((call_id, result)) = finished_call else { return Ok(()) };
                    abort_handles.remove(&call_id);
                    return self.send_reply(call_id, result);
                }
            },
        };
        match event? {
            Event::Returned(run_count) => (self.release_last_runs)(run_count),
            Event::Call(call_id, Call::Fetch(request)) => return self.start_request(call_id, request),
            Event::CancelCall(call_id) => {
                let calls = self.background_calls.as_mut();
                calls.and_then(|calls| calls.abort_handles.remove(&call_id)).inspect(AbortHandle::abort);
            }
            event => self.ordered_events.push_back(event),
        }
        Ok(())
    }

    fn start_request(&mut self, call_id: CallId, request: FetchRequest) -> Result<(), AttemptError> {
        if let Some(error) = self.unsafe_method_error.filter(|_| !["GET", "HEAD"].contains(&request.method.as_str())) {
            return self.send_reply(call_id, Err(CallFailure::from_message(error)));
        }
        self.has_sent_request = true;
        let http_client = self.http_client;
        self.start_in_background(call_id, async move {
            http_client.fetch(request).await.map(Answer::Response).map_err(CallFailure::from_message)
        });
        Ok(())
    }
}
