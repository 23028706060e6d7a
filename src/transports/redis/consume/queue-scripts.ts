/** On a consumer group. KEYS are its streams, ARGV[1] is its name, and ARGV[2] a reader's. */
import { LEASE_TIME } from "../../../driver.ts";
import { type Script, script } from "../client/link.ts";
import { WEIGH } from "./log.ts";

const groupScript = (body: string): Script =>
  script(`#!lua flags=allow-oom
${WEIGH}
local group, me = ARGV[1], ARGV[2]
local function positionIn(key)
  for _, info in ipairs(call('EXISTS', key) == 1 and call('XINFO', 'GROUPS', key) or {}) do
    if info[2] == group then return info[8] end
  end
end
${body}`);

export const CREATE: Script = groupScript(`
for i, key in ipairs(KEYS) do
  if not positionIn(key) then call('XGROUP', 'CREATE', key, group, ARGV[i + 1], 'MKSTREAM') end
end`);

export const DELETE: Script = groupScript(`
for _, key in ipairs(KEYS) do
  if positionIn(key) then call('XGROUP', 'DESTROY', key, group) end
end`);

/** For each stream: the last id given out, how many are pending, and the first of those. */
export const PROGRESS: Script = groupScript(`
local found = {}
for i, key in ipairs(KEYS) do
  local position = positionIn(key)
  if not position then return false end
  found[i] = { position, unpack(call('XPENDING', key, group), 1, 2) }
end
return found`);

/**
 * Takes entries whose lease has run out, if asked to, and then new ones. Each comes with its stream's index and its
 * lapses. The consumer "returned" holds those that were handed back in good order, which is no lapse.
 */
export const CLAIM: Script = groupScript(`
local events, bytes, found = tonumber(ARGV[3]), tonumber(ARGV[4]), {}
local function isFull() return #found >= events or bytes <= 0 end
local function take(entry, i, lapses)
  entry[3], entry[4] = i - 1, lapses
  found[#found + 1], bytes = entry, bytes - sizeOf(entry[2])
end
for i, key in ipairs(ARGV[5] == 'true' and KEYS or {}) do
  for _, pending in ipairs(call('XPENDING', key, group, 'IDLE', ${LEASE_TIME}, '-', '+', events)) do
    local count = pending[4] + (pending[2] == 'returned' and 0 or 1)
    local entry = not isFull() and pending[2] ~= me and call('XCLAIM', key, group, me, 0, pending[1], 'RETRYCOUNT', count)[1]
    if entry then take(entry, i, count - 1) end
  end
  for _, consumer in ipairs(call('XINFO', 'CONSUMERS', key, group)) do
    if consumer[4] == 0 and consumer[6] > 60000 then call('XGROUP', 'DELCONSUMER', key, group, consumer[2]) end
  end
end
for i, key in ipairs(KEYS) do
  while not isFull() do
    local chunk = chunkFor(events - #found, bytes)
    local read = call('XREADGROUP', 'GROUP', group, me, 'COUNT', chunk, 'STREAMS', key, '>')
    for _, entry in ipairs(read and read[1][2] or {}) do
      if not isFull() then take(entry, i, 0) else
        call('XGROUP', 'SETID', key, group, found[#found][1])
        call('XACK', key, group, entry[1])
      end
    end
    if not read or #read[1][2] < chunk then break end
  end
end
return { found, isFull() and 1 or 0 }`);

/** Acks a JSON list of ids for each stream. Then, as ARGV[3] says, it renews the reader's entries or gives them up. */
export const SETTLE: Script = groupScript(`
local heir = ({ renew = me, ['return'] = 'returned', abandon = 'abandoned' })[ARGV[3]]
for i, key in ipairs(KEYS) do
  local acks = cjson.decode(ARGV[i + 3])
  for first = 1, #acks, 1000 do call('XACK', key, group, unpack(acks, first, math.min(first + 999, #acks))) end
  for _, pending in ipairs(heir and call('XPENDING', key, group, '-', '+', 1000000, me) or {}) do
    call('XCLAIM', key, group, heir, 0, pending[1], 'IDLE', heir == me and 0 or ${LEASE_TIME}, 'JUSTID')
  end
  if heir and heir ~= me then call('XGROUP', 'DELCONSUMER', key, group, me) end
end`);
