-- The UTC calendar. Scripts have no `os.date`.

local DAY = 86400
local FIRST_MONDAY = 4 * DAY
local SECONDS = { minute = 60, hour = 3600, day = DAY, week = 7 * DAY }
local MONTH_DAYS = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }

local function leap_years_before(year)
  return math.floor((year - 1) / 4) - math.floor((year - 1) / 100) + math.floor((year - 1) / 400)
end

local function year_start(year)
  return (365 * (year - 1970) + leap_years_before(year) - leap_years_before(1970)) * DAY
end

local function month_end(moment)
  local year = 1970 + math.floor(moment / (366 * DAY))
  while year_start(year + 1) <= moment do
    year = year + 1
  end
  local leap_day = leap_years_before(year + 1) - leap_years_before(year)
  local ends_at = year_start(year)
  for month, days in ipairs(MONTH_DAYS) do
    ends_at = ends_at + (month == 2 and days + leap_day or days) * DAY
    if ends_at > moment then
      return ends_at
    end
  end
end

-- When the calendar period that contains `moment` ends, or 0 if there is no window ('').
local function window_end(window, moment)
  moment = math.floor(moment)
  if window == '' then
    return 0
  elseif window == 'month' then
    return month_end(moment)
  end
  return moment - (moment - FIRST_MONDAY) % SECONDS[window] + SECONDS[window]
end
