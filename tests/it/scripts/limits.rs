//! Script resource limits, and the lifecycle of the script process.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pgjobd::script_runtime::protocol::*;

use super::engine::{ProcessDriver, build_run, build_source, unwrap_error, unwrap_result};

#[tokio::test]
async fn out_of_memory_error_names_limit() {
    for body in [
        "const all = []; for (;;) all.push({ at: all.length })",
        "new Array(1e9).fill(1)",
        "'x'.repeat(2 ** 28).split('')",
        "new Uint8Array(2 ** 30).fill(1)",
        "const all = []; for (;;) all.push(new Uint8Array(1e6))",
        "new WebAssembly.Memory({ initial: 16384 })",
        "for (;;) await new Promise(resolve => { (this.all ??= []).push(resolve); resolve() })",
    ] {
        let reason = match ProcessDriver::new()
            .execute_batch(&format!("async function run() {{ {body} }}"), 1, |_| build_run("{}"))
            .await
        {
            Ok(mut outcomes) => unwrap_error(outcomes.remove(0)),
            Err(exit) => exit.reason,
        };
        assert!(reason.contains("more than its 64 MB of memory (--script-memory)"), "{body}: {reason}");
    }
}

#[tokio::test]
async fn earlier_runs_do_not_count_against_the_limit() {
    let text = "function run(heap) {
        kept = Array.from({ length: 56 }, () => heap ? new Array(2 ** 17).fill(0.5) : new Uint8Array(2 ** 20).fill(1));
        return kept.length;
    }";
    let mut driver = ProcessDriver::new();
    for index in 0..40 {
        driver
            .execute_batch(&format!("function run() {{ return new URL('a:{index}') }}"), 8, |_| build_run("{}"))
            .await
            .unwrap();
    }
    for outcome in driver.execute_batch(text, 8, |index| build_run(&(index % 2).to_string())).await.unwrap() {
        assert_eq!(unwrap_result(outcome), 56);
    }
}

#[tokio::test]
async fn results_checkpoints_and_logs_are_bounded() {
    let mut driver = ProcessDriver::new();
    assert!(unwrap_result(driver.execute_body("return 'x'.repeat(2 ** 20 - 2)").await).is_string());
    for body in
        ["return 'é'.repeat(2 ** 19)", "return job.resume('x'.repeat(2 ** 20))", "job.save('x'.repeat(2 ** 20))"]
    {
        let error = unwrap_error(driver.execute_body(body).await);
        assert!(error.contains("limit of 1 MB (--max-result)"), "{error}");
    }
    assert!(driver.events.is_empty());

    unwrap_result(driver.execute_body("print('é'.repeat(1e6)); for (let i = 0; i < 150; i++) print(i)").await);
    assert_eq!(driver.events.len(), 101);
    assert!(matches!(&driver.events[0], Event::Log { message, .. } if message.len() < 17_000));
    assert!(matches!(driver.events[100], Event::LogsDropped(51)));
}

#[tokio::test]
async fn crash_error_names_signal() {
    let mut driver = ProcessDriver::new();
    unwrap_result(driver.execute_body("").await);
    let pid = rustix::process::Pid::from_raw(driver.process.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::ABORT).unwrap();
    let reason = driver.next_event("").await.unwrap_err().reason;
    assert!(reason.starts_with("the script crashed the JavaScript engine") && reason.contains("SIGABRT"), "{reason}");
}

#[tokio::test]
async fn infinite_loop_exits_when_daemon_socket_closes() {
    let (mut daemon_socket, child_socket) = UnixStream::pair().unwrap();
    let mut child = tokio::process::Command::new(env!("CARGO_BIN_EXE_pgjobd"))
        .args(["script-process", "67108864", "1024", "10"])
        .stdin(OwnedFd::from(child_socket))
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let batch =
        Batch { source_id: 1, job_name: None, map_params: None, is_dataset: false, runs: vec![build_run("{}")] };
    let source = build_source(1, "loop", "print('spinning'); for (;;) {}");
    for request in [Request::Batch(batch), Request::Source(source)] {
        let frame = postcard::to_stdvec(&request).unwrap();
        daemon_socket.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).unwrap();
    }
    daemon_socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut received = Vec::new();
    for byte in std::io::Read::bytes(std::io::BufReader::new(daemon_socket)) {
        received.push(byte.unwrap());
        if received.ends_with(b"spinning") {
            break;
        }
    }
    assert!(received.ends_with(b"spinning"));
    assert!(tokio::time::timeout(Duration::from_secs(60), child.wait()).await.unwrap().unwrap().success());
}
