import { ageOf } from "../consume/age.ts";
import type { OutboxStats } from "../port/store.ts";
import type { Connection, GroupStats } from "../port/transport.ts";
import { aBoolean, checkOptions } from "../support/options.ts";
import { earliest } from "../support/time.ts";
import type { BackgroundStart } from "./background-start.ts";
import type { BrokerClient } from "./broker-client.ts";
import type { GroupStatus, LocalGroup } from "./group.ts";
import { type InstanceReport, readReports } from "./report.ts";
import type { Storage } from "./storage.ts";

export interface GroupSummary extends Omit<GroupStats, "reports" | "oldest"> {
  /** When it was read, in ISO 8601. This is by the broker's clock, as the times of reports and dead letters are. */
  at: string;
  /** How long the oldest event of the backlog has been due, in milliseconds; 0 if there is none. Undefined if nothing tells. */
  age: number | undefined;
  /** The longest time for which one of its keys has been stuck, in milliseconds; 0 if none is. */
  stuckAge: number;
  /** One from each live instance, wherever it runs. */
  reports: InstanceReport[];
  /** This instance's own view, for a group that it defines. */
  local?: GroupStatus;
}

export interface Stats {
  groups: GroupSummary[];
  /** Only on a bus with a store. */
  outbox?: OutboxStats;
}

/** Each is true by default. The broker and the store can be down apart, and the outbox matters most when the broker is. */
export interface StatsOptions {
  /** With false, the broker is not asked. */
  groups?: boolean;
  /** With false, the store is not asked. */
  outbox?: boolean;
}

export interface Health {
  /** Whether this instance is connected, and every group of it is consuming. */
  ok: boolean;
  /** For a readiness probe. The same as `ok`, but with `tolerateOutage` it stays true from the start until the stop. */
  ready: boolean;
  /** Why it is not `ok`. */
  problems: string[];
  groups: GroupStatus[];
}

/** What a bus is made of. */
export interface Parts {
  readonly groups: readonly LocalGroup[];
  readonly brokers: readonly BrokerClient[];
  readonly storage: Storage | undefined;
}

/** The instances know of what the broker does not show: the events in key queues, the retries that wait, and on RabbitMQ all. */
function summaryOf({ oldest, ...stats }: GroupStats, connection: Connection): GroupSummary {
  const reports = readReports(stats.reports).map(({ inHand: _, ...report }) => report);
  const ageAt = (time: number | undefined): number | undefined =>
    time === undefined ? undefined : Math.max(0, Math.round(ageOf(connection, time)));
  const stuckSince = earliest(reports.map(({ stuck }) => Date.parse(stuck[0]?.since ?? "")));
  const due = earliest([oldest, stuckSince, ...reports.map((report) => Date.parse(report.oldest ?? ""))]);
  const at = new Date(connection.now()).toISOString();
  return { ...stats, at, age: stats.backlog === 0 ? 0 : ageAt(due), stuckAge: ageAt(stuckSince) ?? 0, reports };
}

interface ListedGroup {
  readonly stats: GroupStats;
  readonly broker: BrokerClient;
  readonly local: LocalGroup | undefined;
}

/** By name. Of a transport other than `home`, only this bus's own groups are listed. */
export async function listGroups({ groups, brokers }: Parts, home: BrokerClient): Promise<ListedGroup[]> {
  const listed: ListedGroup[] = [];
  for (const broker of brokers) {
    for (const stats of await broker.use((connection) => connection.stats())) {
      const local = groups.find((group) => group.name === stats.name && group.broker === broker);
      if (local || broker === home) listed.push({ stats, broker, local });
    }
  }
  return listed.sort((a, b) => (a.stats.name < b.stats.name ? -1 : 1));
}

export async function readStats(parts: Parts, home: BrokerClient, options: StatsOptions): Promise<Stats> {
  checkOptions("stats()", options, { groups: aBoolean, outbox: aBoolean });
  const { storage } = parts;
  const listed = options.groups === false ? [] : await listGroups(parts, home);
  const summaries = listed.map(({ stats, broker, local }) => ({
    ...summaryOf(stats, broker.connection as Connection),
    ...(local && { local: local.status() }),
  }));
  return storage && options.outbox !== false
    ? { groups: summaries, outbox: await storage.stats() }
    : { groups: summaries };
}

function problemsOf({ groups, brokers, storage }: Parts): string[] {
  const problems: string[] = [];
  for (const { transport, connection } of brokers) {
    const problem = connection
      ? (connection.problem() ?? connection.stall?.())
      : `Not yet connected to ${transport.name}.`;
    if (problem) problems.push(problem);
  }
  for (const group of groups) {
    const problem = group.problem();
    if (problem) problems.push(`Group "${group.name}" is not consuming: ${problem}`);
  }
  return [...problems, ...(storage?.problems() ?? [])];
}

export function judgeHealth(parts: Parts, stopped: boolean, start: BackgroundStart | undefined): Health {
  const problems = stopped ? ["The bus was stopped."] : problemsOf(parts);
  if (start?.fault && !stopped) problems.push(start.fault.message);
  const ok = problems.length === 0;
  return {
    ok,
    ready: ok || (start?.isReady === true && !stopped),
    problems,
    groups: parts.groups.map((group) => group.status()),
  };
}
