//! Executes the interleaved runs of one job's ES module, for the rest of the process's life.

use std::convert::Infallible;
use std::time::Instant;

use v8::{Global, PinScope, Value};

use super::engine::Engine;
use super::module_loader;
use super::protocol::{Batch, Event, Module, Outcome, Request, RunKey};
use super::values::{call_function, create_integer, create_string};

pub async fn serve(mut engine: Engine, modules: Vec<Module>) -> Infallible {
    let (ipc, script_name) = (engine.state.ipc, modules[0].source.name.clone());
    let outcome = evaluate_modules(&mut engine, &script_name, modules).await;
    let is_evaluated = matches!(outcome, Outcome::Succeeded(_));
    ipc.send_now(RunKey::default(), Event::Done { outcome, micros: 0 });
    if !is_evaluated {
        // The daemon kills the process.
        ipc.receive_blocking(|_| false);
    }
    engine.state.is_module.set(true);
    let namespace = engine.with_scope(|scope, _| Global::new(scope, module_loader::get_entry_namespace(scope)));

    let socket = ipc.register_socket();
    loop {
        engine.run_event_loop(&socket, false).await;
        report_ended_runs(&engine);
        while let Some(request) = ipc.take_request() {
            ipc.begin_turn();
            match engine.handle_request(request) {
                None => report_ended_runs(&engine),
                Some(Request::Batch(batch)) => start_batch(&mut engine, batch, &script_name, &namespace),
                Some(request) => panic!("protocol violation: a module's process received {request:?}"),
            }
        }
    }
}

async fn evaluate_modules(engine: &mut Engine, script_name: &str, modules: Vec<Module>) -> Outcome {
    fn evaluate(scope: &mut PinScope, _: v8::FunctionCallbackArguments, mut value: v8::ReturnValue) {
        if let Some(promise) = module_loader::evaluate_entry_module(scope) {
            value.set(promise);
        }
    }

    // `Atomics.wait` would block the other runs without using CPU time, by which a stall is detected.
    engine.get_isolate().set_allow_atomics_wait(false);
    engine.call_hook(|hooks| &hooks.prepare_module_context);
    if let Err(error) = engine.with_scope(|scope, _| module_loader::compile_graph(scope, modules)) {
        return Outcome::Failed { error, result: None };
    }
    let run_key = RunKey::default();
    engine.call_start_hook(run_key, |scope, hooks| {
        let evaluate = v8::Function::new(scope, evaluate)?.into();
        let arguments = [create_integer(scope, run_key.0), create_string(scope, script_name)?, evaluate];
        call_function(scope, &hooks.start_evaluation, &arguments).map(drop)
    });
    engine.finish_single_run().await
}

fn start_batch(engine: &mut Engine, mut batch: Batch, script_name: &str, namespace: &Global<Value>) {
    let (ipc, started_at) = (engine.state.ipc, Instant::now());
    engine.begin_batch(&batch, script_name, namespace);
    let mut next_run = ipc.begin_batch(std::mem::take(&mut batch.runs));
    while let Some(run) = next_run {
        ipc.begin_turn();
        engine.start_run(run, batch.map_params.as_deref());
        report_ended_runs(engine);
        next_run = ipc.take_next_run();
    }
    ipc.send(RunKey::default(), Event::BatchStarted { micros: started_at.elapsed().as_micros() as u64 });
}

fn report_ended_runs(engine: &Engine) {
    for (run_key, outcome) in engine.state.ended_runs.borrow_mut().drain(..) {
        engine.state.ipc.send(run_key, Event::Done { outcome, micros: 0 });
    }
}
