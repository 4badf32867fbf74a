local TEXT, MOST = 'text', 2 ^ 53 -- Lua's numbers are exact up to MOST

local function is_whole(n, least) return n and n >= least and n <= MOST and n == math.floor(n) end

-- Reads "token ... [option value]... [also token...]", where the options begin at
-- ARGV[first]. allowed gives each option's least value, or TEXT. The result has
-- the options by name, tokens and keys_each; or else problem.
local function read_arguments(first, allowed, most_keys)
  local args = {tokens = {ARGV[1]}}
  for i = first, #ARGV, 2 do
    local name, value = ARGV[i], ARGV[i + 1]
    local least = allowed[name]
    if name == 'also' then
      args.tokens = {ARGV[1], unpack(ARGV, i + 1)}
      break
    elseif not least then
      return {problem = 'unknown option ' .. (string.match(name, '^%w+$') or '')}
    elseif not value or args[name] then
      return {problem = name .. ' needs one value'}
    elseif least ~= TEXT and not is_whole(tonumber(value), least) then
      return {problem = name .. ' must be a whole number from ' .. least .. ' to 2^53'}
    end
    args[name] = least == TEXT and value or tonumber(value)
  end
  if not ARGV[1] then return {problem = 'no token'} end
  args.keys_each = #KEYS / #args.tokens
  if not is_whole(args.keys_each, 1) or args.keys_each > most_keys then
    return {problem = 'wrong number of keys'}
  end
  for at = 1, args.keys_each > 1 and #KEYS or 0, args.keys_each do
    local fence = args.keys_each > 2 and KEYS[at + 2]
    if KEYS[at] == KEYS[at + 1] or KEYS[at] == fence or KEYS[at + 1] == fence then
      return {problem = "a lock's keys must differ"}
    end
  end
  return args
end
