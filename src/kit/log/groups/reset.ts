import { LanebusError } from "../../../errors.ts";
import type { Counts, ExternalSource, LogDriver, Positions } from "../../../port/driver.ts";
import type { ResetCounts, ResetPlan, ResetPoint } from "../../../port/transport.ts";
import { newToken } from "../../../support/token.ts";
import { checkResettable, existing } from "../../group-rules.ts";
import { announceVersion } from "../../membership/roster.ts";
import { type CountAfter, countBetween, countMove, Resets, totalOf } from "../../reset.ts";
import { keys } from "../../state/keys.ts";
import { countsOf, scan } from "../scan-counts.ts";
import type { GroupDefinition, GroupRecord } from "./definition.ts";
import type { Registry } from "./registry.ts";
import { readRoutes, readSource, type Standing } from "./standing.ts";

/** Copies that are not found by then count as events. */
const COPY_SEARCH_TIME = 10_000;

/** The unsettled events past `target` that will not come again, though `countMove` takes it that they will. */
async function countUnbound(
  { floor, position, pending }: Standing,
  target: number,
  countAfter: CountAfter,
): Promise<{ pending: number; unread: number }> {
  const read = await countBetween(countAfter, Math.max(floor, target), position);
  return {
    pending: Math.min(read, pending.filter((at) => at > target).length),
    unread: await countAfter(Math.max(position, target)),
  };
}

/** A reset gives the group a new incarnation, so its checkpoints, journals and inbox ids all stop counting at once. */
export class LogResets {
  readonly #driver: LogDriver;
  readonly #registry: Registry;
  readonly #resets: Resets<GroupRecord>;

  constructor(driver: LogDriver, registry: Registry, closed: AbortSignal) {
    const { stateStore } = driver;
    this.#driver = driver;
    this.#registry = registry;
    this.#resets = new Resets({
      stateStore,
      closed,
      read: async (name) => (await registry.get(name)).record,
      awaitInstances: ({ name, version }) => announceVersion(stateStore, keys.roster(name), version),
      apply: (record) => this.#apply(record),
    });
  }

  /** The group, for an instance to join. */
  async joinable(name: string): Promise<GroupDefinition> {
    const group = await this.#registry.get(name);
    return group.record.resetting ? this.#resets.joinable(name).then(() => this.joinable(name)) : group;
  }

  async plan(name: string, from: ResetPoint): Promise<ResetPlan> {
    const registry = this.#registry;
    const group = await registry.get(name);
    checkResettable(group.record);
    const source = await registry.sourceOf(group.record);
    if (source?.isWorkQueue) {
      const message = `Group "${name}" reads a work queue, which keeps no history and has no position to move. To skip its backlog, purge it.`;
      throw new LanebusError("UNSUPPORTED", message);
    }
    const decide = (): Promise<GroupRecord> =>
      registry.update(name, (stored) => this.#moved(existing(name, stored), source, from));
    return {
      ...(await this.#count(group, source, from)),
      run: (whileStopped) => this.#resets.run(name, decide, whileStopped),
    };
  }

  /** As for a new group, today's bindings hold for all of the history. */
  async #moved(record: GroupRecord, source: ExternalSource | undefined, from: ResetPoint): Promise<GroupRecord> {
    const group = this.#registry.define(record);
    const { routes } = await readRoutes(this.#registry, group);
    const heads = await this.#driver.heads(group.start.length);
    const [incarnation, version] = [newToken(), record.version + 1];
    return {
      ...record,
      incarnation,
      version,
      rebornAt: version,
      reset: incarnation,
      resetting: true,
      resetAt: heads.map((_, route) => Math.max(routes[route]?.floor ?? 0, record.resetAt?.[route] ?? 0)),
      changes: [{ after: await this.#positionsAt(from, heads), add: group.bindings, remove: [] }],
      sourceStart: from === "beginning" ? 0 : await (from === "now" ? source?.head() : source?.positionAt(from)),
    };
  }

  async #positionsAt(from: ResetPoint, heads: Positions): Promise<Positions> {
    if (typeof from === "string") return heads.map((head) => (from === "now" ? head : 0));
    const counts = await countsOf(this.#driver);
    return Promise.all(heads.map((_, route) => counts.positionAt(route, from)));
  }

  async #apply(record: GroupRecord): Promise<void> {
    const registry = this.#registry;
    const group = registry.define(record);
    const source = await registry.sourceOf(record);
    await registry.queueOf(group)?.delete();
    if (record.mode === "unordered") await source?.queue.delete();
    await registry.createQueues(group, source);
    await registry.clearRoutes(group);
    await registry.update(record.name, (stored) => {
      const current = existing(record.name, stored);
      return current.reset === record.reset ? { ...current, resetting: undefined } : current;
    });
  }

  async #count(old: GroupDefinition, source: ExternalSource | undefined, from: ResetPoint): Promise<ResetCounts> {
    const registry = this.#registry;
    const [{ routes }, inSource] = await Promise.all([
      readRoutes(registry, old),
      source && readSource(registry, old, source),
    ]);
    // Only now, so that a running group cannot have read past "now".
    const next = registry.define(await this.#moved(old.record, source, from));
    const counts = await countsOf(this.#driver);
    const moves = await Promise.all(
      routes.map(async (standing, route): Promise<ResetCounts> => {
        const target = next.start[route] as number;
        const under = (group: GroupDefinition) => (after: number) => group.count(counts, route, after);
        const { repeat, skip } = await countMove(standing, target, under(old), under(next));
        const copiesEnd = Math.min(standing.position, next.record.resetAt?.[route] as number);
        const copies = await this.#countCopies(counts, old.record.name, route, target, copiesEnd);
        const unbound = await countUnbound(standing, target, (after) => old.countUnbound(counts, route, after));
        return { repeat: repeat - copies + unbound.pending, skip: skip + unbound.pending + unbound.unread };
      }),
    );
    if (source && inSource)
      moves.push(await countMove(inSource, next.record.sourceStart ?? 0, (after) => source.count(after)));
    return totalOf(moves);
  }

  /** A broker's counts cannot tell the group's retries and replays from the events that were sent to it. */
  async #countCopies(counts: Counts, group: string, route: number, after: number, through: number): Promise<number> {
    const sentAfter = (position: number): Promise<number> => counts.entries(route, position, (_, to) => to === group);
    let left = await countBetween(sentAfter, after, through);
    let copies = 0;
    if (left === 0) return 0;
    const stop = AbortSignal.timeout(COPY_SEARCH_TIME);
    for await (const entries of scan(this.#driver.route(route), after, stop, { group, patterns: [] })) {
      const sent = entries.filter(({ to }) => to === group).slice(0, left);
      copies += sent.filter(({ note }) => note !== undefined).length;
      left -= sent.length;
      if (left === 0) break;
    }
    return copies;
  }
}
