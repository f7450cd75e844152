-- Shared by every script. KEYS[1] is the queue's key prefix, which also routes the call in a
-- Cluster. ARGV[1] holds the arguments as MessagePack. docs/architecture.md lists the keys.
local prefix, args = KEYS[1], cmsgpack.unpack(ARGV[1])
local GROUP = 'workers'
local FORMAT = 1
-- Keys of a request that nobody finishes, because its entry was deleted, go after this long.
local ABANDONED_MS = 7 * 24 * 3600 * 1000
-- Stand-in owners of entries that were given up: in good order, or by a worker that is failing.
local HANDED_OVER, DROPPED = 'handed-over', 'dropped'
-- An idle time beyond any lease.
local FOR_EVER_MS = 1000000000000
-- Live workers beat twice a second, so a longer pause means that Redis was away.
local OUTAGE_MS = 1250

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function run_key(id) return prefix .. 'run:' .. id end
local function claim_key(stream, entry) return prefix .. 'claim:' .. stream .. ':' .. entry end
local function events_key(id) return prefix .. 'events:' .. id end
local function cancel_key(id) return prefix .. 'cancel:' .. id end
local function adapter_key(version) return prefix .. 'adapter:' .. version end
local function cancelled(id) return redis.call('EXISTS', cancel_key(id)) == 1 end

-- Where a request's events go until the last one.
local function journal_key(id, blocking)
  return blocking and prefix .. 'journal:' .. id or events_key(id)
end

local function failed(reply) return type(reply) == 'table' and reply.err end

local function memory_beyond(share_of_limit)
  local memory = redis.pcall('INFO', 'memory')
  if failed(memory) then return false end
  local function bytes(name) return tonumber(string.match(memory, '\n' .. name .. ':(%d+)')) or 0 end
  local used = bytes('used_memory') - bytes('mem_not_counted_for_evict')
  return bytes('maxmemory') > 0 and used > share_of_limit * bytes('maxmemory')
end

-- XPENDING, with nothing pending where the group is gone.
local function pending(stream, ...)
  local reply = redis.pcall('XPENDING', prefix .. stream, GROUP, ...)
  if not failed(reply) then return reply end
  if string.find(reply.err, 'NOGROUP') then return {} end
  error(reply)
end

local function payload_of(entry)
  local payload, fields = '', entry[2]
  for i = 1, #fields, 2 do
    if fields[i] == 'json' then payload = fields[i + 1] end
  end
  return payload
end

local function remove_entry(stream, entry)
  redis.call('XACK', prefix .. stream, GROUP, entry)
  redis.call('XDEL', prefix .. stream, entry)
  redis.call('DEL', claim_key(stream, entry))
end

-- The statuses in `workers`, split into the live ones and the names of the rest.
local function read_workers(now)
  local live, gone = {}, {}
  local fields = redis.call('HGETALL', prefix .. 'workers')
  for i = 1, #fields, 2 do
    local ok, status = pcall(cjson.decode, fields[i + 1])
    if ok and type(status) == 'table' and (tonumber(status.expires_at) or 0) * 1000 > now then
      live[fields[i]] = status
    else
      gone[#gone + 1] = fields[i]
    end
  end
  return live, gone
end
