import { busStopped } from "../../errors.ts";
import type { LogDriver } from "../../port/driver.ts";
import { unsupported } from "../../port/errors.ts";
import type { Connection, OpenSettings, Tap, Transport } from "../../port/transport.ts";
import { type Awaitable, ignore } from "../../support/async.ts";
import { invalidOption } from "../../support/options.ts";
import { endsWithin } from "../../support/time.ts";
import { letterStore } from "../dead-letters.ts";
import { exceptOutage } from "../faults.ts";
import { Memberships } from "../memberships.ts";
import { startCounter } from "../state/starts.ts";
import { checkedAppend } from "./append.ts";
import { peekRoute } from "./backlog.ts";
import type { Checkpoint } from "./consume/checkpoint.ts";
import { readParked } from "./consume/route-store.ts";
import { namespaceDeletion } from "./groups/deletion.ts";
import { LogMembership } from "./groups/membership.ts";
import { Namespace, retentionOf } from "./groups/namespace.ts";
import { Registry } from "./groups/registry.ts";
import { LogResets } from "./groups/reset.ts";
import { leaderElection } from "./leader.ts";
import { readStats } from "./stats.ts";
import { tapLog } from "./tap.ts";

const LEADER_HANDOVER_TIME = 500;

/** The transport for a broker that is a log. `name` is for messages. `open` tries once, as `Transport.open` does. */
export function logTransport(name: string, open: (settings: OpenSettings) => Awaitable<LogDriver>): Transport {
  return { name, open: async (settings) => connectLog(await open(settings), settings, name) };
}

/** It takes charge of the driver, and closes it on failure too. */
export async function connectLog(driver: LogDriver, settings: OpenSettings, name = "log"): Promise<Connection> {
  const { stateStore } = driver;
  const { clock } = stateStore;
  const namespace = new Namespace(stateStore, settings);
  try {
    if (stateStore.leaseTime === Infinity && !(stateStore.signal && stateStore.listen))
      throw invalidOption(`The ${name} driver's state store needs a finite leaseTime, or signal() and listen().`);
    await namespace.open();
  } catch (error) {
    await driver.close();
    throw error;
  }

  const members = new Memberships<LogMembership>();
  const taps = new Set<Tap>();
  const checkpoints = new Set<Checkpoint>();
  const report = exceptOutage(settings.report, () => driver.problem(), members.closed);
  const registry = new Registry(driver, namespace);
  const resets = new LogResets(driver, registry, members.closed);
  const appender = checkedAppend(name, driver, registry);
  const appendRun = driver.appendRun?.bind(driver);
  const leader = leaderElection({ driver, namespace, registry, report });
  let isCandidate = false;
  const runForLeader = (): void => {
    if (isCandidate || members.closed.aborted) return;
    isCandidate = true;
    void leader.join();
  };
  // A tool that only looks at a namespace does none of its maintenance.
  if (!settings.mustExist) runForLeader();

  return {
    partitions: namespace.partitions,
    maxEventSize: driver.maxEventSize,
    batching: driver.batching,
    retention: { get: () => namespace.read().then(retentionOf), set: (ms) => namespace.setRetention(ms) },
    now: () => stateStore.now(),
    ...(clock && { ageOf: (time) => clock.ageOf(time) }),
    problem: () => driver.problem(),
    unbind: (group, pattern) => registry.unbind(group, pattern),
    planReset: (group, from) => resets.plan(group, from),
    peek: (group, partition, visit, stop) => peekRoute(driver, registry, { group, partition, visit, stop }),
    starts: (group) => startCounter(stateStore, group),
    revive: (origin, body) => driver.revive?.(origin, body),
    ...namespaceDeletion(driver, namespace, registry),

    append(batch) {
      runForLeader();
      return appender.append(batch);
    },

    ...(appendRun && {
      appendRun(run) {
        runForLeader();
        return appendRun(run);
      },
    }),

    async declare(spec) {
      if (spec.external !== undefined && !driver.source)
        throw unsupported(name, "external groups", "Give the group the transport that the other software uses.");
      if (spec.mode === "unordered" && !driver.queue)
        throw unsupported(name, "ordered: false", "Leave the option out.");
      await registry.declare(spec);
    },

    async join(spec, consume, composeReport, prepare) {
      runForLeader();
      const [definition, source] = await Promise.all([resets.joinable(spec.name), registry.sourceOf(spec)]);
      const heads = spec.mode === "broadcast" ? await driver.heads(namespace.routes) : [];
      const broadcastFrom = heads.map((head) => (spec.from === "now" ? head : 0));
      const group = { spec, definition, source, broadcastFrom, consume, composeReport };
      const create = (): LogMembership => new LogMembership({ driver, registry, checkpoints, report, ...group });
      return members.join(definition.record, prepare, create);
    },

    async tap(pattern) {
      const heads = await driver.heads(namespace.routes);
      if (members.closed.aborted) throw busStopped();
      const tap = tapLog(driver, heads, pattern, report);
      taps.add(tap);
      return { read: tap.read, close: () => tap.close().finally(() => taps.delete(tap)) };
    },

    async deleteGroup(group) {
      await registry.delete(group);
      appender.forget(group);
    },

    async stats() {
      await Promise.all([...checkpoints].map((checkpoint) => checkpoint.flush()));
      return readStats(driver, registry);
    },

    deadLetters(group) {
      const table = driver.deadLetters(group);
      const store = letterStore(stateStore, group, () => registry.get(group).then(() => table));
      return { ...store, add: (body, note) => table.add(body, note) };
    },

    async journals(group, partition) {
      const refs = registry.ownedCheckpoints(await registry.get(group), partition);
      return (await Promise.all(refs.map((ref) => readParked(driver.pageStore, ref, partition !== undefined)))).flat();
    },

    async close() {
      members.close();
      await endsWithin(LEADER_HANDOVER_TIME, Promise.all([leader.leave(), ...[...taps].map((tap) => tap.close())]));
      leader.abandon(busStopped());
      await driver.close().catch(ignore);
    },
  };
}
