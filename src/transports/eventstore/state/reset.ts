import { LanebusError } from "../../../errors.ts";
import { checkResettable } from "../../../kit/group-rules.ts";
import { readCheckpoint } from "../../../kit/log/consume/checkpoint.ts";
import { clearRoute } from "../../../kit/log/consume/route-store.ts";
import { announceVersion } from "../../../kit/membership/roster.ts";
import { countMove, Resets, totalOf } from "../../../kit/reset.ts";
import { keys } from "../../../kit/state/keys.ts";
import type { ResetCounts, ResetPlan, ResetPoint } from "../../../port/transport.ts";
import { newToken } from "../../../support/token.ts";
import { needsRecords } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import type { Subscription } from "../consume/subscription.ts";
import { parkedStream } from "../storage/names.ts";
import type { GroupAdmin } from "./group-admin.ts";
import type { GroupRecord } from "./registry.ts";

/** Moves a group in its source. Its dead letters and replays are in streams of their own, and stay as they are. */
export class EventStoreResets extends Resets<GroupRecord> {
  readonly #session: Session;
  readonly #admin: GroupAdmin;

  constructor(session: Session, admin: GroupAdmin, closed: AbortSignal) {
    super({
      stateStore: session.stateStore,
      closed,
      read: (name) => session.registry.get(name),
      awaitInstances: (group) =>
        announceVersion(session.rosterStore(group), keys.roster(group.name), group.version ?? 0),
      apply: (group) => this.#apply(group),
    });
    this.#session = session;
    this.#admin = admin;
  }

  async plan(name: string, from: ResetPoint): Promise<ResetPlan> {
    const session = this.#session;
    if (!session.keepsRecords) throw needsRecords("resetGroup()");
    const group = await session.registry.get(name);
    checkResettable(group);
    const { source } = session.subscriptionsOf(group);
    if (source) await this.#checkReplaceable(name, source);
    const decide = async (): Promise<GroupRecord> => {
      const moved = { start: await this.#numberAt(group.external, from), reset: newToken(), resetting: true };
      return session.registry.amend(name, ({ version = 0 }) => ({ ...moved, version: version + 1 }));
    };
    return { ...(await this.#count(group, from)), run: (whileStopped) => this.run(name, decide, whileStopped) };
  }

  async #checkReplaceable(group: string, source: Subscription): Promise<void> {
    const { stream, name } = source;
    const config = (await source.info())?.config;
    // This changes nothing, but refuses a user who is no admin before the group has stopped for them.
    if (config) await source.create(config);
    if ((await this.#session.streams.first(parkedStream(stream, name), 0)) === undefined) return;
    const message = `Group "${group}" has dead letters that the server itself has parked, and a reset would delete those with its subscription. Replay or drop them first.`;
    throw new LanebusError("CONFLICT", message);
  }

  async #numberAt(stream: string, from: ResetPoint): Promise<number> {
    const { streams } = this.#session;
    let high = await streams.end(stream);
    let low = from === "now" ? high : Math.min(high, (await streams.first(stream, 0)) ?? high);
    while (typeof from === "number" && low < high) {
      const middle = Math.floor((low + high) / 2);
      if (((await streams.timeAt(stream, middle)) ?? from) < from) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  async #count(group: GroupRecord, from: ResetPoint): Promise<ResetCounts> {
    const session = this.#session;
    const { source } = session.subscriptionsOf(group);
    const countFrom = (number: number): Promise<number> => this.#admin.countFrom(group.external, number);
    const reading = source
      ? {
          position: (await session.streams.end(group.external)) - (await this.#admin.unsettled(source, group.start)),
          pending: [],
        }
      : await readCheckpoint(session.checkpointOf(group, "source")).then((at) => ({
          ...at,
          stored: at.journal?.counts,
        }));
    return totalOf([await countMove(reading, await this.#numberAt(group.external, from), countFrom)]);
  }

  async #apply(group: GroupRecord): Promise<void> {
    const session = this.#session;
    const { source } = session.subscriptionsOf(group);
    if (source) {
      // A subscription's checkpoint cannot be moved.
      const config = (await source.info())?.config;
      await source.delete();
      if (config) await source.create({ ...config, startFrom: group.start, startPosition: undefined });
    } else {
      const checkpoint = session.checkpointOf(group, "source");
      await clearRoute(session.pageStore, checkpoint);
      await session.stateStore.remove(checkpoint.key);
    }
    await session.registry.amend(group.name, ({ reset }) => (reset === group.reset ? { resetting: undefined } : {}));
  }
}
