import { ignore, LEASE_TIME, type PageStore, type StateStore } from "../../../driver.ts";
import { type Namespace, namespaceScript } from "./namespace.ts";

const PUT = namespaceScript(`
local stored = call('HGET', prefix .. 'records', ARGV[1])
if (stored and stored:match('^%d*') or '') ~= ARGV[3] then return false end
local revision = tick(1)
call('HSET', prefix .. 'records', ARGV[1], whole(revision) .. ' ' .. ARGV[2])
return revision`);

/** One hash, whose values are a revision, a space and the record. */
export function stateStore(namespace: Namespace): StateStore {
  const { link } = namespace;
  return {
    leaseTime: LEASE_TIME,
    clock: link.clock,
    get era() {
      return link.era;
    },
    now: () => link.clock.now(),
    async get(key) {
      const stored = await link.call<Buffer | null>("hget", [namespace.key("records"), key]);
      const [, revision, value = ""] = /^(\d*) ?(.*)$/s.exec(String(stored)) ?? [];
      return stored ? { revision: Number(revision), value } : undefined;
    },
    put: async (key, value, expected) =>
      (await namespace.run<number | null>(PUT, [key, value, expected?.revision || ""])) ?? undefined,
    remove: (key) => link.call("hdel", [namespace.key("records"), key]).then(ignore),
    signal: (key) => void link.call("spublish", [namespace.key("news"), key]).catch(ignore),
    listen: (key, listener) => link.listen(key, listener),
  };
}

const PUT_PAGES = namespaceScript(`
for i = 1, #ARGV, 2 do
  call('ZADD', prefix .. 'page-names', 0, ARGV[i])
  call('HSET', prefix .. 'pages', ARGV[i], ARGV[i + 1])
end`);
const REMOVE_PAGES = namespaceScript(`
for _, name in ipairs(ARGV) do
  call('HDEL', prefix .. 'pages', name)
  call('ZREM', prefix .. 'page-names', name)
end`);

/** A hash, and a sorted set of its names to find those with a prefix. */
export function pageStore(namespace: Namespace): PageStore {
  const { link } = namespace;
  return {
    pageSize: 256 * 1024,
    putPages: (pages) =>
      namespace.run(
        PUT_PAGES,
        pages.flatMap(({ name, text }) => [name, text]),
      ),
    getPage: async (name) => (await link.call<Buffer | null>("hget", [namespace.key("pages"), name]))?.toString(),
    removePages: (names) => namespace.run(REMOVE_PAGES, names),
    async clearPages(prefix) {
      const range = [namespace.key("page-names"), `[${prefix}.`, `(${prefix}/`, "BYLEX", "LIMIT", 0, 500];
      const find = (): Promise<Buffer[]> => link.call("zrange", range);
      for (let names = await find(); names.length > 0; names = await find()) await namespace.run(REMOVE_PAGES, names);
    },
  };
}
