import type { Interest } from "../../../../port/driver.ts";
import { singleFlight } from "../../../../support/async.ts";
import { sleep } from "../../../../support/time.ts";
import { markSweep } from "../../compat.ts";
import { subjectsOf, total } from "../../state/counts.ts";
import { type Bounds, boundsOf, type Streams } from "../../storage/streams.ts";
import type { StreamView } from "../ephemeral.ts";
import { hearing, sweepFilters } from "./interest.ts";
import { nextPosition } from "./lookup.ts";
import { Merge } from "./merge.ts";
import { Sweep, type SweptRoute } from "./sweep.ts";

/** In messages of the stream: a shorter backlog is not worth a sweep, and routes that start closer can share one. */
const FAR = 5000;
/** An instance opens its routes together, but each after its own trips to the server. */
const GATHERING_TIME = 10;
/** What it costs the server to pass over a message, as a part of what it costs both ends to deliver one. */
const PASSING_COST = 1 / 25;

interface Candidate {
  readonly route: number;
  readonly after: number;
  readonly isBusy: Promise<boolean>;
}

interface Gathering {
  readonly candidates: Candidate[];
  readonly swept: Promise<Map<Candidate, SweptRoute> | undefined>;
}

/**
 * A consumer walks over every message of the stream, whatever its filter. So a group that hears little gets through a
 * backlog sooner with a consumer for each of its patterns than with one for each route. This finds when to do that.
 */
export class Sweeps {
  readonly #streams: Streams;
  readonly #view: (filter: string) => StreamView;
  readonly #gatherings = new Map<Interest, Gathering>();
  readonly #census = singleFlight(() => this.#streams.info("events", ">"));

  constructor(streams: Streams, view: (filter: string) => StreamView) {
    this.#streams = streams;
    this.#view = view;
  }

  /** Undefined if the route does better by itself. Routes share a sweep only if their `interest` is one object. */
  async join(interest: Interest, route: number, after: number, bounds: Bounds): Promise<SweptRoute | undefined> {
    const { base, first, last } = bounds;
    const start = Math.max(after, base + first - 1);
    if (base + last - start < FAR) return undefined;
    // A route with no traffic keeps an old checkpoint, and would take the others back over what they have read.
    const next = nextPosition(this.#view(this.#streams.names.routeFilter(route)), base, start).catch(() => Infinity);
    const candidate = { route, after: start, isBusy: next.then((position) => position - start < FAR) };
    let gathering = this.#gatherings.get(interest);
    if (!gathering) {
      const candidates: Candidate[] = [];
      gathering = { candidates, swept: this.#gather(interest, candidates, base).catch(() => undefined) };
      this.#gatherings.set(interest, gathering);
    }
    gathering.candidates.push(candidate);
    return (await gathering.swept)?.get(candidate);
  }

  async #gather(
    interest: Interest,
    candidates: Candidate[],
    base: number,
  ): Promise<Map<Candidate, SweptRoute> | undefined> {
    let busy: boolean[] = [];
    await sleep(GATHERING_TIME);
    while (busy.length < candidates.length) busy = await Promise.all(candidates.map(({ isBusy }) => isBusy));
    this.#gatherings.delete(interest);
    const after = Math.min(...candidates.filter((_, index) => busy[index]).map((candidate) => candidate.after));
    const near = candidates.filter((candidate, index) => busy[index] && candidate.after - after < FAR);
    // A route that was opened twice meanwhile has one share.
    const members = new Map(near.map((candidate) => [candidate.route, candidate]));
    const filters = sweepFilters(this.#streams.names, interest);
    if (filters.length > members.size) return undefined;
    const info = await this.#census();
    const [bounds, subjects] = [boundsOf(info), subjectsOf(this.#streams.names, info)];
    const views = filters.map(({ filter, matches }) => ({ ...this.#view(filter), isAbsent: !subjects.some(matches) }));
    // This takes the backlog to be like the stream as a whole.
    const pass = PASSING_COST * info.state.messages;
    const together = total(subjects.filter(hearing(interest))) + views.filter((view) => !view.isAbsent).length * pass;
    const apart = total(subjects.filter(({ route }) => members.has(route))) + members.size * pass;
    if (bounds.base !== base || together > apart / 2) return undefined;
    const sweep = new Sweep(
      await Merge.open(views, after, bounds, (filter) => markSweep(this.#streams, filter, bounds.last)),
    );
    return new Map([...members].map(([route, candidate]) => [candidate, sweep.join(route, candidate.after)]));
  }
}
