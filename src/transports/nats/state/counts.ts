import { escapeName } from "../../../kit/names.ts";
import type { Counts, EntryFilter } from "../../../port/driver.ts";
import type { Session } from "../client/session.ts";
import type { Address, Names, StreamKind } from "../storage/names.ts";
import { boundsOf, type Streams } from "../storage/streams.ts";
import { probe, startingAfter } from "./slice.ts";

interface Subject extends Address {
  readonly name: string;
  readonly messages: number;
}

function total(subjects: readonly Subject[]): number {
  return subjects.reduce((sum, { messages }) => sum + messages, 0);
}

export async function readCounts(session: Session, names: Names, streams: Streams): Promise<Counts> {
  const read = (kind: StreamKind): ReturnType<Streams["info"]> => streams.info(kind, ">");
  const [events, delayed, dead] = await Promise.all([read("events"), read("delayed"), read("dead")]);
  const subjectsOf = ({ state }: typeof events): Subject[] =>
    Object.entries(state.subjects ?? {}).map(([name, messages]) => ({ ...names.addressOf(name), name, messages }));
  const [eventSubjects, delayedSubjects] = [subjectsOf(events), subjectsOf(delayed)];
  const bounds = boundsOf(events);
  const counted = new Map<string, Promise<number>>();

  const countAfter = async (filter: string, after: number): Promise<number> => {
    // A look at the next message is far cheaper than a consumer, and most routes have none.
    if (!(await streams.get("events", { seq: after - bounds.base + 1, next_by_subj: filter }))) return 0;
    const info = await probe(session, names.stream("events"), {
      filter_subject: filter,
      ...startingAfter(after, bounds),
    });
    return info.num_pending;
  };

  const countOnce = (filter: string, after: number): Promise<number> => {
    const count = counted.get(`${after} ${filter}`) ?? countAfter(filter, after);
    counted.set(`${after} ${filter}`, count);
    return count;
  };

  return {
    async count(route: number, after: number, matches: EntryFilter): Promise<number> {
      const present = eventSubjects.filter((subject) => subject.route === route);
      const heard = present.filter(({ type, to }) => matches(type, to));
      if (heard.length === 0 || after >= bounds.base + bounds.last) return 0;
      if (after < bounds.base + bounds.first) return total(heard);
      const onRoute = await countOnce(names.routeFilter(route), after);
      if (onRoute === 0 || heard.length === present.length) return onRoute;
      let count = 0;
      for (const { name } of heard) count += await countOnce(name, after);
      return count;
    },
    delayed: async (group) => total(delayedSubjects.filter(({ to }) => to === group)),
    dead: async (group) => dead.state.subjects?.[names.subject("dead", escapeName(group))] ?? 0,
  };
}
