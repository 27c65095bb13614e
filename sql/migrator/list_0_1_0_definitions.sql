-- The private definitions of release 0.1.0, in the form of `_definition`, which that release does not have.
select kind, unnest(names::text[]), ''::bytea
from (values
    ('routine', '{
        _access_problem, _acts_for, _add_chunk, _add_observer, _adopt, _after_changed, _after_status, _alert,
        _alert_failures, _alert_troubles, _append, _ask_retention, _attach, _audit_admin, _audit_row,
        _audit_run, _audit_truncate, _awaited, _backoff, _batches_query, _begin_update, _bring_up, _cache_key,
        _calling_run, _cancel, _change_details, _check_not_in_folder, _check_observable, _check_params,
        _check_run_as, _check_size, _check_tenant, _children_ended, _claim, _close, _code, _current_run, _cycle,
        _daemon_role, _data_chunks, _default_owner, _deploy, _did_you_mean, _drain, _drop_caches,
        _drop_module_rows, _drop_old_output, _due_for, _edit_distance, _empty_trash, _end_now, _enqueue,
        _exists_for, _expire_rest, _expire_runs, _expiry, _find_job, _finish, _fire, _first_run_at, _forget,
        _gated_tick, _grant, _graph_problem, _graph_runs_ended, _graph_ticks, _handlers_behind, _has_access,
        _heartbeat, _hidden_params, _hides_params, _hint, _hint_ready, _hint_waiting, _holds_rows, _if_mine,
        _inputs, _install_module, _is_admin, _is_ahead, _is_displaced, _is_held, _is_member, _is_member_of_any,
        _is_overdue, _is_queued, _job_defaults, _job_to_repeat, _job_updated, _jobs_added, _jobs_changed,
        _jobs_removed, _keep, _keep_query, _key_expression, _know_partition_files, _large_params, _last_chunk,
        _last_run, _lock_gate, _lock_modules, _lock_pipeline, _logged_warnings, _map, _mark, _may_change,
        _may_notify, _may_pin, _may_return, _may_see, _may_submit, _me, _merged_params, _name_list,
        _new_partition_files, _no_such_run, _notice_truncation, _notice_truncations, _observed,
        _observed_events, _observer_follows_job, _observing, _open_gate, _own, _owner_for, _park,
        _pass_on_handlers, _pinned_source, _place_triggers, _purge, _put_back, _queue_updates, _rank, _readers,
        _record, _release, _reload, _reload_after, _reload_texts, _remap, _remove_modules, _remove_observer,
        _replace_params, _report_files, _requeue, _require, _reschedule, _resolve_url, _results, _retire,
        _revoke, _role_of, _roles_of, _room_for_keys, _runs_as, _save, _secured_for, _session_role, _set_after,
        _set_aside, _settle, _shape, _skip, _slots, _source_chunk, _source_chunks, _stage_for, _store_text,
        _stored_params, _submit_change, _submit_due_changes, _submit_event, _submit_waiting_changes,
        _submitted_by_run, _suggestions, _superseded, _survey, _tables_of, _tangled_jobs, _tell, _tend,
        _textresource_changed, _textresource_defaults, _token_problem, _tree, _triggers_for,
        _unsuccessful_children, _untended, _updates_ended, _upstream, _upstream_ended, _use_token, _vars_for,
        _vars_of, _visible_runs, _waiting_for, _wake
    }'),
    ('view', '{
        _abandoned_module, _alerted, _cache_state, _callable, _default_handler, _default_handler_problem, _job,
        _live_module_file, _missing_handler, _module_job, _overdue, _pause, _retention, _rule, _tenant,
        _trouble_now, _unmet, _visible_output, _visible_params, _visible_subscription, _waiting_in_graph
    }'),
    ('trigger', '{
        after_deleted on job, after_inserted on job, after_truncated on job, after_updated on job, audit on job,
        audit on textresource, audit_truncate on job, audit_truncate on textresource, changed on textresource,
        defaults on job, defaults on textresource, deleted on job, inserted on job, renamed on job,
        truncated on job, truncated on textresource, updated on job
    }'),
    ('policy', '{tenant on job, tenant on textresource, tenant on _queue, tenant on _history}')
) released (kind, names)
