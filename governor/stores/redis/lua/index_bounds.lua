return table.concat(redis.call('HVALS', BOUNDS))
