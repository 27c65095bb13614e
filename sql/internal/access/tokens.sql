-- Tokens for the admin port. Only the SHA-256 of each is stored; with 244 random bits it needs no salt or stretching.

-- Why the token is invalid, or null. Both the name and the oid of each role must match, so a re-created role does not
-- inherit tokens.
create or replace function _get_token_problem(token_row _token) returns text language sql stable
return case
    when token_row.expires <= clock_timestamp() then 'it has expired'
    when to_regrole(quote_ident(token_row.role)) is distinct from token_row.role_id
        then 'its role has been dropped, or was renamed a moment ago'
    when not _has_access(token_row.role) then 'its role has lost its access'
    when not (select rolcanlogin from pg_roles where oid = token_row.role_id) then 'its role may not log in'
    when to_regrole(quote_ident(token_row.created_by)) is distinct from token_row.creator_id
        or not _acts_for(token_row.created_by, token_row.role)
        then 'the role that created it no longer acts for its role'
end;

-- Called by the daemon. Returns the token's role and problem, or null if no token has `token_hash`.
create or replace function _use_token(token_hash bytea) returns jsonb language plpgsql as $$
declare
    token_row _token;
    problem text;
begin
    select * into token_row from _token where hash = token_hash;
    if not found then
        return null;
    end if;
    problem := _get_token_problem(token_row);
    if problem is null and (token_row.last_used > clock_timestamp() - interval '1 minute') is not true then
        set local synchronous_commit = off;
        update _token set last_used = clock_timestamp()
        where hash = (select hash from _token where hash = token_hash for update skip locked);
    end if;
    return jsonb_build_object('role', token_row.role, 'oid', token_row.role_id::oid::bigint, 'problem', problem);
end
$$;
