import { escapeName, type LogDriver, type OpenSettings } from "../../driver.ts";
import { appender } from "./append.ts";
import type { Link } from "./client/link.ts";
import { Counter } from "./consume/counts.ts";
import { revive, routeStream, type Stream } from "./consume/entry.ts";
import { streamLog } from "./consume/log.ts";
import { streamQueue } from "./consume/queue.ts";
import { deadLetters } from "./dead-letters.ts";
import { delays } from "./delays.ts";
import { externalSource, linkTo } from "./external.ts";
import type { ResolvedOptions } from "./options.ts";
import { Namespace } from "./storage/namespace.ts";
import * as records from "./storage/records.ts";
import { trim } from "./storage/trim.ts";

export async function openDriver(options: ResolvedOptions, settings: OpenSettings): Promise<LogDriver> {
  const namespace = new Namespace(options, settings);
  const { link } = namespace;
  const stateStore = records.stateStore(namespace);
  const sources = new Map<string, { link: Link; opened: Promise<void> }>();
  const links = (): Link[] => [link, ...[...sources.values()].map((source) => source.link)];
  const streamOf = (route: number): Stream => routeStream(link, namespace.key(`route:${route}`), route);
  // All routes draw their positions from one counter.
  const head = async (): Promise<number> => Number(await link.call("hget", [namespace.key("meta"), "last"]));
  await link.open();

  return {
    maxEventSize: 8 * 1024 * 1024,
    // The server stores one batch while this process encodes the next.
    batching: { size: 128, parallel: 2, atomic: true },
    stateStore,
    pageStore: records.pageStore(namespace),
    revive,
    ...delays(namespace),
    append: appender(namespace, options.replicas),
    heads: async (routes) => new Array<number>(routes).fill(await head()),
    route: (route) => streamLog(streamOf(route)),
    trim: (policy) => trim(namespace, policy),
    deadLetters: (group) => deadLetters(namespace, group),
    deleteNamespace: () => namespace.delete(),
    problem: () => links().find(({ outage }) => outage)?.outage?.message,

    queue: (group, routes) =>
      streamQueue({
        name: escapeName(group),
        streams: Array.from({ length: routes }, (_, route) => streamOf(route)),
        stateStore,
      }),

    async counts() {
      const counter = new Counter();
      return {
        entries: (route, after, matches) => counter.entries(streamOf(route), after, matches),
        first: (route, after, matches) => counter.first(streamOf(route), after, matches),
        positionAt: async (route, time) => counter.positionAt(streamOf(route), time, await head()),
        dead: async (group) => (await deadLetters(namespace, group).snapshot()).count,
      };
    },

    async source(group, name) {
      const key = options.keyPrefix + name;
      let source = sources.get(key);
      if (!source) {
        const link = linkTo({ key, targets: options.targets, report: settings.report });
        source = { link, opened: link.open() };
        source.opened.catch(() => sources.delete(key));
        sources.set(key, source);
      }
      await source.opened;
      return externalSource(
        source.link,
        key,
        `lanebus:${escapeName(settings.namespace)}:${escapeName(group)}`,
        stateStore,
      );
    },

    async close() {
      for (const each of links()) each.close();
    },
  };
}
