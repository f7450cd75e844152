#!lua flags=allow-oom
-- One step's business for all of a worker's requests: check ownership, store and publish events,
-- finish, renew, hand over and look for cancellations. Safe to repeat. It runs on a full Redis
-- too, since finishing requests is what frees memory.
local MAX_PUBLISHED = 1024 * 1024
local MAX_DEAD = 10000

local owned = {}
local function owns(stream, entry, deliveries)
  if not owned[stream] then
    owned[stream] = {}
    for _, held in ipairs(pending(stream, '-', '+', 1000000, args.worker)) do
      owned[stream][held[1]] = held[4]
    end
  end
  return owned[stream][entry] == deliveries
end

local function append(key, id, seq, event, publish)
  redis.call('XADD', key, '0-' .. seq, 'json', event)
  if not publish then return end
  if #event > MAX_PUBLISHED then
    local kind = string.match(event, '^{"type":"(%a+)"')
    event = string.format('{"id":"%s","seq":%d,"type":"%s","truncated":true}', id, seq, kind)
  end
  redis.call('PUBLISH', key, event)
end

-- Stored with the first event. It repeats the binding, which a failover may have lost.
local function store_record(stream, entry, id, blocking, opening)
  local run, claim = run_key(id), claim_key(stream, entry)
  redis.call('HSET', run, 'v', FORMAT, 'stream', stream, 'entry', entry, 'hash', opening.hash,
    'record', opening.record, 'fingerprint', opening.fingerprint, 'length', opening.length,
    'blocking', blocking and 1 or 0)
  redis.call('HSET', claim, 'id', id)
  if opening.adapter ~= '' then
    redis.call('HSET', run, 'adapter', opening.adapter)
    redis.call('SADD', adapter_key(opening.adapter) .. ':users', id)
  end
  redis.call('PEXPIRE', run, ABANDONED_MS)
  redis.call('PEXPIRE', claim, ABANDONED_MS)
end

-- In the same call as the last event, so that no death can come between them.
local function pass_on(id, last, webhook)
  if webhook then
    local chore = 'webhook:' .. id .. ':' .. now_ms()
    redis.call('HSET', prefix .. chore, 'v', FORMAT, 'id', id, 'url', webhook, 'event', last)
    redis.call('ZADD', prefix .. 'chores', 0, chore)
  end
  local batch, index = string.match(id, '^batch%.(%x+)%.(%d+)$')
  if batch and redis.call('HEXISTS', prefix .. 'batch:' .. batch .. ':open', index) == 1 then
    redis.call('HSET', prefix .. 'batch:' .. batch .. ':results', index, last)
  end
end

local function finish(id, seq, ending)
  local run, events, hash = run_key(id), events_key(id), ending.hash
  append(events, id, seq, ending.last, true)
  pass_on(id, ending.last, ending.webhook)
  local adapter = redis.call('HGET', run, 'adapter')
  if adapter then redis.call('SREM', adapter_key(adapter) .. ':users', id) end
  for _, field in ipairs(redis.call('HKEYS', run)) do
    local stream, entry = string.match(field, '^copy (%S+) (%S+)$')
    if stream then remove_entry(stream, entry) end
  end
  redis.call('DEL', run, journal_key(id, true), cancel_key(id))
  redis.call('HSET', run, 'v', FORMAT, 'hash', hash, 'finished', 1)
  redis.call('PEXPIRE', run, args.retention_ms)
  redis.call('PEXPIRE', events, args.retention_ms)
end

-- Returns a verdict, and a number to go with it, unless all is well.
local function serve(stream, entry, deliveries, id, blocking, sent, events, opening, ending)
  if not owns(stream, entry, deliveries) then return 'lost' end
  if events[1] or ending.last then
    local journal = journal_key(id, blocking)
    local stored = redis.call('XLEN', journal)
    if stored < sent then return 'behind', stored end
    for seq = stored + 1, sent + #events do
      append(journal, id, seq, events[seq - sent], not blocking)
    end
    if stored == 0 and events[1] then
      redis.call('PEXPIRE', journal, ABANDONED_MS)
      store_record(stream, entry, id, blocking, opening)
    end
  end
  if ending.last then finish(id, blocking and 1 or sent + #events + 1, ending) end
  if ending.dead then
    redis.call('XADD', prefix .. 'dead', 'MAXLEN', MAX_DEAD, '*', 'json', ending.dead)
  end
  if ending.last or ending.dead then return remove_entry(stream, entry) end
  if ending.release then
    local heir = ending.release == 'orderly' and HANDED_OVER or DROPPED
    redis.call('XCLAIM', prefix .. stream, GROUP, heir, 0, entry, 'IDLE', FOR_EVER_MS, 'JUSTID')
    return
  end
  if args.renew then redis.call('XCLAIM', prefix .. stream, GROUP, args.worker, 0, entry, 'JUSTID') end
  if id ~= '' and cancelled(id) then return 'cancelled' end
end

local verdicts = {}
for i, claim in ipairs(args.claims) do
  local ok, verdict, number = pcall(serve, unpack(claim))
  if not ok then
    -- Someone else wrote to this request's keys. That must not stop the others.
    local message = failed(verdict) or tostring(verdict)
    if not (message:find('WRONGTYPE') or message:find('equal or smaller')) then error(verdict) end
    redis.call('DEL', events_key(claim[4]), journal_key(claim[4], true))
    verdict, number = 'behind', 0
  end
  if verdict then verdicts[#verdicts + 1] = {i - 1, verdict, number or 0} end
end
return verdicts
