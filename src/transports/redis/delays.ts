import { afterUnref, type Delays, ignore, TopicWaiter } from "../../driver.ts";
import { STORE } from "./append.ts";
import { type Namespace, namespaceScript } from "./storage/namespace.ts";

/** The forwarder's timer runs by this machine's clock, so it checks the server's this often. */
const LONGEST_WAIT = 5000;

/** Gives the time until the next event is due. */
const FORWARD = namespaceScript(`${STORE}
local key, events, bytes = prefix .. 'delayed', {}, 0
local function at(rank) return unpack(call('ZRANGE', key, rank, rank, 'WITHSCORES')) end
local member, due = at(0)
while member and due * 1000 <= micros and #events < 500 and bytes < 4e6 do
  events[#events + 1], bytes = cmsgpack.unpack(member:sub(17)), bytes + #member
  member, due = at(#events)
end
if #events > 0 then
  store(events, true)
  call('ZREMRANGEBYRANK', key, 0, #events - 1)
end
for _, event in ipairs(events) do
  if event[4] ~= '' then call('HINCRBY', prefix .. 'delayed-counts', event[4], -1) end
end
return member and math.ceil(due - micros / 1000) or ${LONGEST_WAIT}`);

/** Gives the next cursor. */
const DROP = namespaceScript(`
local counts = prefix .. 'delayed-counts'
local page = (call('HGET', counts, ARGV[1]) or '0') == '0' and { '0', {} } or call('ZSCAN', prefix .. 'delayed', ARGV[2], 'COUNT', 200)
for i = 1, #page[2], 2 do
  if cmsgpack.unpack(page[2][i]:sub(17))[4] == ARGV[1] then call('ZREM', prefix .. 'delayed', page[2][i]) end
end
if page[1] == '0' then call('HDEL', counts, ARGV[1]) end
return page[1]`);

/** A sorted set by due time. Each member begins with a tick, which keeps the order of events that are due together. */
export function delays(namespace: Namespace): Delays {
  return {
    countDelayed: async (group) => Number(await namespace.link.call("hget", [namespace.key("delayed-counts"), group])),
    async dropDelayed(group) {
      for (let cursor = ""; cursor !== "0"; ) cursor = String(await namespace.run(DROP, [group, cursor || 0]));
    },
    async forwardDelayed({ draining }) {
      const waiter = new TopicWaiter(namespace.link, ["delayed"], draining);
      let cancel = ignore;
      try {
        while (await waiter.next()) {
          cancel();
          cancel = afterUnref(Math.min(await namespace.run<number>(FORWARD), LONGEST_WAIT), waiter.wake);
        }
      } finally {
        cancel();
        waiter.close();
      }
    },
  };
}
