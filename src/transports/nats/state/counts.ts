import type { StoredMsg, StreamInfo } from "@nats-io/jetstream";
import { escapeName } from "../../../kit/names.ts";
import type { Counts, EntryFilter } from "../../../port/driver.ts";
import { fromStored, NatsEntry } from "../consume/entry.ts";
import { probe, sequenceAt, startingAfter } from "../consume/ephemeral.ts";
import type { Names, SubjectAddress } from "../storage/names.ts";
import { boundsOf, firstAfter, type Streams } from "../storage/streams.ts";

interface Subject extends SubjectAddress {
  readonly name: string;
  readonly messages: number;
}

export function subjectsOf(names: Names, { state }: StreamInfo): Subject[] {
  return Object.entries(state.subjects ?? {}).map(([name, messages]) => ({ ...names.addressOf(name), name, messages }));
}

export function total(subjects: readonly Subject[]): number {
  return subjects.reduce((sum, { messages }) => sum + messages, 0);
}

type Question<Answer> = (filter: string, after: number) => Promise<Answer>;

/** Groups that stand at the same place share the answer. */
function shared<Answer>(ask: Question<Answer>): Question<Answer> {
  const answers = new Map<string, Promise<Answer>>();
  return (filter, after) => {
    const answer = answers.get(`${after} ${filter}`) ?? ask(filter, after);
    answers.set(`${after} ${filter}`, answer);
    return answer;
  };
}

export async function readCounts(streams: Streams): Promise<Counts> {
  const { session, names } = streams;
  const [events, dead] = await Promise.all([
    streams.info("events", ">"),
    streams.info("dead", names.subject("dead", "*")),
  ]);
  const eventSubjects = subjectsOf(names, events);
  const bounds = boundsOf(events);
  const sequences = new Map<number, Promise<number>>();

  /** A look at the next message is far cheaper than a consumer, and most routes have none. */
  const anyAfter = shared(
    (filter, after): Promise<StoredMsg | undefined> => streams.get("events", firstAfter(after, bounds.base, filter)),
  );

  const entryAfter = async (filter: string, after: number): Promise<NatsEntry | undefined> => {
    const stored = await anyAfter(filter, after);
    return stored && new NatsEntry(...fromStored(stored), bounds.base, names.addressOf(stored.subject));
  };

  const countAfter = async (filter: string, after: number): Promise<number> => {
    if (!(await anyAfter(filter, after))) return 0;
    const info = await probe(session, names.stream("events"), {
      filter_subject: filter,
      ...startingAfter(after, bounds),
    });
    return info.num_pending;
  };

  const countOnce = shared(countAfter);

  return {
    async entries(route: number, after: number, matches: EntryFilter): Promise<number> {
      const present = eventSubjects.filter((subject) => subject.route === route);
      const matched = present.filter(({ type, to }) => matches(type, to));
      if (matched.length === 0 || after >= bounds.base + bounds.last) return 0;
      if (after < bounds.base + bounds.first) return total(matched);
      if (matched.length === present.length) return countOnce(names.routeFilter(route), after);
      if (!(await anyAfter(names.routeFilter(route), after))) return 0;
      let count = 0;
      for (const { name } of matched) count += await countOnce(name, after);
      return count;
    },
    async first(route: number, after: number, matches: EntryFilter): Promise<NatsEntry | undefined> {
      const next = await entryAfter(names.routeFilter(route), after);
      if (!next || matches(next.type, next.to)) return next;
      let first: NatsEntry | undefined;
      for (const { name } of eventSubjects.filter((each) => each.route === route && matches(each.type, each.to))) {
        const entry = await entryAfter(name, after);
        if (entry && entry.position < (first?.position ?? Infinity)) first = entry;
      }
      return first;
    },
    async positionAt(_route: number, time: number): Promise<number> {
      // The routes share one stream, and a queue over several of them has one position.
      const sequence = sequences.get(time) ?? sequenceAt(session, names.stream("events"), time);
      sequences.set(time, sequence);
      return bounds.base + (await sequence);
    },
    dead: async (group) => dead.state.subjects?.[names.subject("dead", escapeName(group))] ?? 0,
  };
}
