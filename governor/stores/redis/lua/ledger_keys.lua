-- The keys of one ledger. A cap's name is "<window>:<ends at>:<key>".

local CAPS = KEYS[1] -- hash: cap to "<spent> <held> <limit> <spends>"
local WINDOWS = KEYS[2] -- sorted set: the caps that have a window, by its end
local HOLDS = KEYS[3] -- hash: open hold to JSON, with its claims by cap, and its entry for SPEND as `spend`
local LEASES = KEYS[4] -- sorted set: open holds, by the end of their lease
local ENDED = KEYS[5] -- sorted set: ended holds, by when they may be forgotten
local OVERRIDES = KEYS[6] -- hash: "<window>:<key>" to a limit
local THRESHOLDS = KEYS[7] -- hash: cap to the thresholds that it has reached, each between commas
local AUDIT = KEYS[8] -- set: audit records
local SPEND = KEYS[9] -- sorted set, in text order: "<series>\n<day>\n<row>\n<totals>"
local LISTED = KEYS[10] -- string: present once the set of all ledgers has this one
local IDEMPOTENCY_SECONDS = tonumber(ARGV[1])
