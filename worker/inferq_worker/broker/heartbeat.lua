#!lua flags=allow-oom
-- Publishes a worker's status, or withdraws it, and clears away what dead workers left.
local KEEP_CONTROL_MS = 24 * 3600 * 1000
local now, workers, pulse = now_ms(), prefix .. 'workers', prefix .. 'pulse'

if now - (tonumber(redis.call('HGET', pulse, 'at')) or 0) > OUTAGE_MS then
  redis.call('HSET', pulse, 'calm_at', now + args.lease_ms)
end
redis.call('HSET', pulse, 'at', now)

if args.status then
  -- On Redis's clock, which is the one that every reader can check.
  local expiry = string.format('{"expires_at":%.3f,', (now + args.lease_ms) / 1000)
  redis.call('HSET', workers, args.worker, expiry .. string.sub(args.status, 2))
else
  redis.call('HDEL', workers, args.worker)
end
redis.call('PEXPIRE', workers, ABANDONED_MS)
redis.call('PEXPIRE', pulse, ABANDONED_MS)

if args.sweep then
  local live, gone = read_workers(now)
  for _, name in ipairs(gone) do redis.call('HDEL', workers, name) end
  for _, stream in ipairs(args.streams) do
    local consumers = redis.pcall('XINFO', 'CONSUMERS', prefix .. stream, GROUP)
    for _, consumer in ipairs(failed(consumers) and {} or consumers) do
      -- Deleting a consumer would drop any entries that it holds.
      local name, held = consumer[2], consumer[4]
      if held == 0 and not live[name] then
        redis.call('XGROUP', 'DELCONSUMER', prefix .. stream, GROUP, name)
      end
    end
  end
  redis.call('XTRIM', prefix .. 'control', 'MINID', now - KEEP_CONTROL_MS)
end
