import { digestOfKey, type HandState } from "../consume/observe/in-hand.ts";
import type { StuckKey } from "../consume/observe/stuck.ts";
import { type KeyQueue, readJournal } from "../consume/park/key-queue.ts";
import { type DeadLetter, readLetter } from "../consume/settle/dead-letter.ts";
import { hasCode } from "../errors.ts";
import { salvageKey } from "../event/envelope.ts";
import { partitionOf } from "../event/partition.ts";
import type { SagaTable } from "../port/store.ts";
import type { Body, Connection, GroupStats, StoredLetter } from "../port/transport.ts";
import { inspectKey, type SagaKey } from "../saga/inspect.ts";
import { Lines } from "../support/async.ts";
import { explain } from "../support/describe.ts";
import { endsWithin } from "../support/time.ts";
import type { BrokerClient } from "./broker-client.ts";
import { type InstanceReport, readReports, type StoredReport } from "./report.ts";
import { listGroups, type Parts } from "./status.ts";

const MOST_LETTERS = 20;
const GROUPS_AT_ONCE = 8;
/** For all the groups' backlogs together, and for their saga states. */
const SEARCH_TIME = 5000;

/** Where one key stands in one group. */
export interface KeyInGroup {
  group: string;
  /** When the group was read, by the broker's clock, in ISO 8601. */
  at: string;
  /**
   * - `waiting`: it has events, and no instance has begun on them.
   * - `idle`: none of its events was found.
   * - `unknown`: its instance holds more keys back than it reports.
   */
  state: HandState | "parked" | "waiting" | "idle" | "unknown";
  /** Its events that wait: those behind the one in hand or the letter that parked it, or else all. */
  waiting: number;
  /** False if the backlog could not be read through, and so may have more of them. */
  isComplete: boolean;
  /** Failed attempts of the event in hand. */
  attempts: number;
  /** The instance that has it in hand, or owns its partition. Absent while one that is stopping runs it. */
  instance?: Pick<InstanceReport, "id" | "service" | "host" | "pid">;
  /** The cause, if it is among the stuck keys that its instance reports. */
  stuck?: StuckKey;
  /** Its 20 oldest, and the one that parked it. */
  letters: DeadLetter[];
  /** How many it has in all. */
  dead: number;
  saga?: SagaKey;
  /** Why the store could not be asked for a saga state. */
  storeProblem?: string;
}

type InStore = Pick<KeyInGroup, "saga" | "storeProblem">;

interface Count {
  readonly events: number;
  readonly isComplete: boolean;
}

interface Stored {
  readonly queue: KeyQueue | undefined;
  readonly letters: DeadLetter[];
  readonly dead: number;
}

/** Spares most bodies their parsing. It looks for a part of the key that JSON has no reason to escape. */
function mayHold(key: string): (body: Body) => boolean {
  const [word = ""] = key.split(/[^\w-]+/).sort((a, b) => b.length - a.length);
  return (body) =>
    (typeof body === "string" ? body : Buffer.from(body.buffer, body.byteOffset, body.length)).includes(word);
}

async function countInBacklog(
  connection: Connection,
  stats: GroupStats,
  key: string,
  stop: AbortSignal,
): Promise<Count> {
  let events = 0;
  if (stats.backlog === 0) return { events, isComplete: true };
  const mayBe = mayHold(key);
  const visit = ({ body }: { body: Body }): void => {
    if (mayBe(body) && salvageKey(body) === key) events++;
  };
  const isComplete = await connection.peek?.(stats.name, partitionOf(key, connection.partitions), visit, stop);
  return { events, isComplete: isComplete ?? false };
}

async function readQueue(connection: Connection, stats: GroupStats, key: string): Promise<KeyQueue | undefined> {
  if (stats.backlog + stats.parked.keys === 0) return undefined;
  const journals = await connection.journals?.(stats.name, partitionOf(key, connection.partitions));
  return readJournal(journals?.join("") ?? "").get(key);
}

async function readLetters(
  connection: Connection,
  stats: GroupStats,
  key: string,
  queue: KeyQueue | undefined,
): Promise<Pick<Stored, "letters" | "dead">> {
  const letters: DeadLetter[] = [];
  const mayBe = mayHold(key);
  let dead = 0;
  const only = (stored: StoredLetter): boolean => {
    if (!mayBe(stored.body) && !mayBe(stored.note)) return false;
    const { letter, note } = readLetter(stored);
    if (letter.event.key !== key) return false;
    const behind = letter.parked && note.parks === queue?.parkedBy ? (queue?.size ?? 0) : 0;
    if (++dead <= MOST_LETTERS || letter.parked) letters.push({ ...letter, behind });
    return true;
  };
  if (stats.dead > 0) await connection.deadLetters(stats.name).snapshot({ only });
  return { letters, dead };
}

/** A database that is down is often why a key is stuck, so the search goes on without it. */
async function readSaga(sagas: SagaTable | undefined, group: string, key: string, deadline: number): Promise<InStore> {
  if (!sagas) return {};
  const left = deadline - performance.now();
  const reading = left > 0 ? inspectKey(sagas, group, key) : undefined;
  if (!reading || !(await endsWithin(left, reading)))
    return { storeProblem: `The store has not answered within ${SEARCH_TIME / 1000} s.` };
  return reading.then(
    (saga) => (saga ? { saga } : {}),
    (error: unknown) => ({ storeProblem: explain(error) }),
  );
}

function standingOf(
  connection: Connection,
  stats: GroupStats,
  key: string,
  backlog: Count,
  stored: Stored,
): KeyInGroup {
  const { queue, letters, dead } = stored;
  const reports = readReports(stats.reports);
  const digest = digestOfKey(key);
  const partition = partitionOf(key, connection.partitions);
  const found = backlog.events + (queue?.size ?? 0);
  const isParked = queue?.parkedBy !== undefined;
  const holder = isParked ? undefined : reports.find(({ inHand }) => inHand?.keys?.[digest]);
  const owner = holder ?? reports.find(({ partitions }) => partitions.includes(partition));
  const stuck = isParked ? undefined : owner?.stuck.find((each) => each.key === key);
  // An instance that is stopping has no report. The next owner holds the key back for as long as that one's handler runs.
  const isLeftRunning = !holder && owner !== undefined && queue?.running !== undefined;
  const instance = isLeftRunning ? undefined : owner;
  const [inHand, attempts = 0, behind = 0] = holder?.inHand?.keys[digest] ?? [
    isLeftRunning ? "running" : stuck?.state,
    stuck?.attempts,
    stuck?.behind,
  ];
  const mayHide = ({ inHand }: StoredReport): boolean => inHand?.isPartial ?? true;
  const isHidden = (found > 0 || !backlog.isComplete) && (owner ? [owner] : reports).some(mayHide);
  const atRest = found > 0 ? "waiting" : "idle";
  const waiting = inHand ? Math.max(found - 1, backlog.isComplete && found > 0 ? 0 : behind) : found;
  return {
    group: stats.name,
    at: new Date(connection.now()).toISOString(),
    state: isParked ? "parked" : (inHand ?? (isHidden ? "unknown" : atRest)),
    waiting,
    isComplete: backlog.isComplete,
    attempts,
    ...(instance && {
      instance: { id: instance.id, service: instance.service, host: instance.host, pid: instance.pid },
    }),
    ...(stuck && { stuck }),
    letters,
    dead,
  };
}

export async function findKey(parts: Parts, home: BrokerClient, key: string): Promise<KeyInGroup[]> {
  const groups = await listGroups(parts, home);
  const sagas = parts.storage?.session.sagas;
  const stop = AbortSignal.timeout(SEARCH_TIME);
  const deadline = performance.now() + SEARCH_TIME;
  // Apart, so that a long search of letters takes none of the others' time.
  const inBacklogs = new Lines(GROUPS_AT_ONCE);
  const inLetters = new Lines(GROUPS_AT_ONCE);
  const inSagas = new Lines(GROUPS_AT_ONCE);
  const search = async (connection: Connection, stats: GroupStats): Promise<KeyInGroup[]> => {
    const readStored = async (): Promise<Stored> => {
      const queue = await readQueue(connection, stats, key);
      return { queue, ...(await readLetters(connection, stats, key, queue)) };
    };
    const [backlog, stored, inStore] = await Promise.all([
      inBacklogs.run(() => countInBacklog(connection, stats, key, stop)),
      inLetters.run(readStored),
      inSagas.run(() => readSaga(sagas, stats.name, key, deadline)),
    ]);
    return [{ ...standingOf(connection, stats, key, backlog, stored), ...inStore }];
  };
  const skipDeleted = (error: unknown): never[] => {
    if (hasCode(error, "UNKNOWN_GROUP")) return [];
    throw error;
  };
  const searches = groups.map(({ broker, stats }) => broker.use((connection) => search(connection, stats)));
  return (await Promise.all(searches.map((each) => each.catch(skipDeleted)))).flat();
}
