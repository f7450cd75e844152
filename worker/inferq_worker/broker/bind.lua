#!lua flags=allow-oom
-- Ties a request's id to one entry, so that it has one owner however often it was sent.

-- A backlog that fills Redis can only shrink by being served, so requests still start a little
-- past maxmemory. Beyond that there may be nothing left to expire, so they go one at a time, each
-- when the one before has expired.
local HEADROOM = 1.1

local stream, entry, id = args.stream, args.entry, args.id
local held = pending(stream, entry, entry, 1, args.worker)[1]
if not held or held[4] ~= args.deliveries then return {'lost'} end

local run = run_key(id)
local hash, first_stream, first_entry, finished, record, blocking =
  unpack(redis.call('HMGET', run, 'hash', 'stream', 'entry', 'finished', 'record', 'blocking'))

if not hash then
  redis.call('DEL', events_key(id), journal_key(id, true))
elseif hash ~= args.hash then
  return {'conflict'}
elseif finished then
  remove_entry(stream, entry)
  return {'duplicate'}
elseif (first_stream ~= stream or first_entry ~= entry)
  and redis.call('XRANGE', prefix .. first_stream, first_entry, first_entry)[1] then
  -- The copy stays in the stream until the run ends: its producer reads a missing entry as loss.
  redis.call('XACK', prefix .. stream, GROUP, entry)
  redis.call('HSET', run, 'copy ' .. stream .. ' ' .. entry, 1)
  return {'duplicate'}
end

if args.generates and not record and memory_beyond(HEADROOM) then
  local last = redis.call('GET', prefix .. 'overfull')
  if last and last ~= id and redis.call('EXISTS', run_key(last)) == 1 then
    return redis.error_reply('OOM Redis is over its maxmemory')
  end
  redis.call('SET', prefix .. 'overfull', id, 'PX', ABANDONED_MS)
end

local claim = claim_key(stream, entry)
redis.call('HSET', run, 'v', FORMAT, 'hash', args.hash, 'stream', stream, 'entry', entry)
redis.call('HSET', claim, 'id', id, 'bound', args.deliveries)
redis.call('PEXPIRE', run, ABANDONED_MS)
redis.call('PEXPIRE', claim, ABANDONED_MS)

local events = {}
if record then
  for i, stored in ipairs(redis.call('XRANGE', journal_key(id, blocking == '1'), '-', '+')) do
    events[i] = stored[2][2]
  end
end
local attempts = tonumber(redis.call('HGET', claim, 'attempts')) or 1
local fingerprint = redis.call('HGET', run, 'fingerprint')
return {'bound', now_ms(), cancelled(id) and 1 or 0, attempts, record or '', fingerprint or '', events}
