#!lua flags=allow-oom
-- Stores and publishes a worker's answer to a control message.
local key = prefix .. 'acks:' .. args.id
redis.call('XADD', key, '*', 'json', args.ack)
redis.call('PEXPIRE', key, args.retention_ms)
redis.call('PUBLISH', key, args.ack)
