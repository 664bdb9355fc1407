-- Extend the leases of those holds that are open. Returns the time, in whole seconds.

local lease = ARGV[2]

for i = 3, #ARGV do
  redis.call('ZADD', LEASES, 'XX', now + lease, ARGV[i])
end
return math.floor(now)
