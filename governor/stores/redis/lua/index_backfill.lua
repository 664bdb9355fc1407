-- Index pending runs. ARGV has each run's id and its expiry when it was read, and then its entry, start and cost.

local last_expiry = now
for i = 1, #ARGV, 5 do
  local id, expiry_read, entry = ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2]
  local expires_at = tonumber(redis.call('ZSCORE', PENDING, id))
  if expires_at then
    if entry == '' then
      remove_entry(id)
    else
      put_entry(id, expires_at, entry, ARGV[i + 3], ARGV[i + 4])
    end
    if expires_at == expiry_read then
      redis.call('ZREM', PENDING, id)
    end
    last_expiry = math.max(last_expiry, expires_at)
  end
end
keep_keys(last_expiry - now)
