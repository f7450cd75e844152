#!lua flags=allow-oom
-- Claims up to `args.room` new entries, from the streams in the order given, and says which
-- streams still have entries that nobody holds.
local taken, backlogged = {}, {}
for _, stream in ipairs(args.streams) do
  local key = prefix .. stream
  if #taken < args.room then
    local reply = redis.call('XREADGROUP', 'GROUP', GROUP, args.worker, 'COUNT', args.room - #taken,
      'STREAMS', key, '>')
    for _, entry in ipairs(reply and reply[1][2] or {}) do
      taken[#taken + 1] = {stream, entry[1], payload_of(entry)}
    end
  end
  if redis.call('XLEN', key) > (pending(stream)[1] or 0) then backlogged[#backlogged + 1] = stream end
end
return {taken, backlogged}
