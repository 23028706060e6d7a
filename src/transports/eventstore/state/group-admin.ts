import { hasCode, LanebusError } from "../../../errors.ts";
import { type CheckpointRef, readCheckpoint } from "../../../kit/log/consume/checkpoint.ts";
import { floorOf as settledThrough } from "../../../kit/log/consume/progress.ts";
import { clearRoute } from "../../../kit/log/consume/route-store.ts";
import { readInstances } from "../../../kit/membership/reports.ts";
import { keys } from "../../../kit/state/keys.ts";
import { unsupported } from "../../../port/errors.ts";
import { withStores } from "../../../port/route-store.ts";
import type { GroupSpec, GroupStats } from "../../../port/transport.ts";
import { NAME, needsRecords, sourceOnly } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { checkNotDeleted, floorOf, Subscription, type SubscriptionInfo } from "../consume/subscription.ts";
import type { EventStoreDeadLetters } from "../dead-letters/table.ts";
import { LARGEST_SETTING } from "../options.ts";
import { checkStream, checkSubscription, defaultSubscription } from "../storage/names.ts";
import type { GroupRecord } from "./registry.ts";

const MESSAGE_TIMEOUT = 60_000;
const MAX_RETRY_COUNT = 100;

type Timing = Pick<GroupSpec, "name" | "handlerTime">;

/** Creates, counts and deletes groups. */
export class GroupAdmin {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  async declare(spec: GroupSpec): Promise<void> {
    const { client, registry, streams, readsStreams, keepsRecords } = this.#session;
    const { name, mode, external, from } = spec;
    if (external === undefined) throw sourceOnly(`group "${name}" without "external"`);
    if (mode === "ordered" && !keepsRecords) throw needsRecords(`"key"`);
    checkStream(external);
    const subscription = mode === "ordered" ? undefined : this.#subscriptionName(name);
    if (subscription !== undefined) checkSubscription(external, subscription);
    const info = subscription === undefined ? undefined : await new Subscription(client, external, subscription).info();
    if (info) checkNotDeleted(external, info);
    if (info) checkHandlerTime(spec, info.config.messageTimeoutMilliseconds);
    // A subscription from -1 skips to the end again at each restart of the server, until it has a checkpoint.
    const end = readsStreams ? await streams.end(external) : -1;
    const start =
      (info && floorOf(info)) ?? (from === "now" || info ? end : await this.#beginning(name, external, end));
    const bindings = [...spec.bindings].sort();
    const adopted = info !== undefined;
    const record = await registry.declare(spec, { name, mode, external, subscription, adopted, start, bindings });
    const { source, replays } = this.#session.subscriptionsOf(record);
    if (source) await this.subscribe(source, record.start, spec);
    if (replays) await this.subscribeIfAllowed(replays, spec);
  }

  /** Only an admin can create a subscription, and a group can do without that of its replays until the first one. */
  subscribeIfAllowed(replays: Subscription, spec: Timing): Promise<SubscriptionInfo | undefined> {
    return this.subscribe(replays, 0, spec).catch((error: unknown) => {
      if (!hasCode(error, "ACCESS_DENIED")) throw error;
      return undefined;
    });
  }

  /** Makes sure that what is appended to the group's replays will be read. */
  async expectReplays(record: GroupRecord): Promise<void> {
    const { source, replays } = this.#session.subscriptionsOf(record);
    if (!replays || (await replays.info())) return;
    // The group's own limits are not known here, but they fit its source's timeout, so the replays get as long.
    const sourceTimeout = (await source?.info())?.config.messageTimeoutMilliseconds ?? 0;
    const handlerTime = Math.min(sourceTimeout / 2, this.#session.options.messageTimeout ?? Infinity);
    if (await this.subscribeIfAllowed(replays, { name: record.name, handlerTime })) return;
    const message = `The first replay of group "${record.name}" needs a subscription, which only an admin can create. Replay as an admin, or have one run setup() once.`;
    throw new LanebusError("ACCESS_DENIED", message);
  }

  /** Creates the subscription if it is missing. */
  async subscribe(subscription: Subscription, startFrom: number, spec: Timing): Promise<SubscriptionInfo> {
    let info = await subscription.info();
    if (info) return info;
    const ample = Math.min(LARGEST_SETTING, Math.max(MESSAGE_TIMEOUT, Math.ceil(2 * (spec.handlerTime ?? 0))));
    const { messageTimeout = ample, maxRetryCount = MAX_RETRY_COUNT } = this.#session.options;
    checkHandlerTime(spec, messageTimeout);
    const config = { resolveLinktos: true, messageTimeoutMilliseconds: messageTimeout, minCheckPointCount: 1 };
    await subscription.create({ ...config, maxRetryCount, startFrom });
    info = await subscription.info();
    if (info) return info;
    throw new LanebusError("UNAVAILABLE", `The subscription of group "${spec.name}" is not there yet. Try again.`);
  }

  async delete(name: string, { keepSource = false } = {}): Promise<void> {
    const session = this.#session;
    const record = await session.registry.markDeleted(name);
    const { source, replays } = session.subscriptionsOf(record);
    await Promise.all([keepSource || source?.delete(), replays?.delete()]);
    if (!session.keepsRecords) return;
    for (const what of ["dead", "replays"] as const) {
      await session.packer.discardIn(session.streamOf(what, record));
      await session.streams.delete(session.streamOf(what, record));
    }
    for (const key of [session.keyOf("removed", record), keys.letters(name)]) await session.stateStore.remove(key);
    await clearRoute(session.pageStore, session.checkpointOf(record, "source"));
    for (const route of ["source", 0] as const)
      await session.stateStore.remove(session.checkpointOf(record, route).key);
  }

  async stats(record: GroupRecord, letters: EventStoreDeadLetters): Promise<GroupStats> {
    const session = this.#session;
    const { name, bindings, external } = record;
    const { source, replays } = session.subscriptionsOf(record);
    const [{ instances, reports }, dead, ...backlogs] = await Promise.all([
      readInstances(session.rosterStore(record), name),
      session.keepsRecords
        ? letters.snapshot().then(({ count }) => count)
        : source?.info().then((info) => info?.parkedMessageCount),
      ...(source
        ? [this.unsettled(source, record.start), replays ? this.unsettled(replays, 0) : 0]
        : [
            this.#unread(external, session.checkpointOf(record, "source")),
            this.#unread(session.streamOf("replays", record), session.checkpointOf(record, 0)),
          ]),
    ]);
    const backlog = backlogs.reduce((sum, count) => sum + count);
    const stored = source ? undefined : (await readCheckpoint(session.checkpointOf(record, "source"))).journal?.counts;
    const oldest = backlogs[0] && session.readsStreams ? await this.#oldest(record) : undefined;
    return { name, ...withStores(backlog, [stored]), oldest, dead: dead ?? 0, instances, bindings, reports };
  }

  /** Of the source. A subscription's checkpoint is some seconds behind its acks, so there this errs old. */
  async #oldest(record: GroupRecord): Promise<number | undefined> {
    const session = this.#session;
    const { source } = session.subscriptionsOf(record);
    const info = await source?.info();
    const floor = source
      ? ((info && floorOf(info)) ?? record.start)
      : settledThrough(await readCheckpoint(session.checkpointOf(record, "source")));
    return session.streams.timeAt(record.external, Math.max(0, floor)).catch((error: unknown) => {
      if (!hasCode(error, "RESOURCE_LOST")) throw error;
      return undefined;
    });
  }

  /** A new group asks for what is left of its stream, so only what is trimmed from then on counts as skipped. */
  async #beginning(group: string, stream: string, end: number): Promise<number> {
    const { registry, streams } = this.#session;
    if (end <= 0) return 0;
    const stored = await registry.stored(group);
    return stored && !stored.deleted ? stored.start : ((await streams.first(stream, 0)) ?? end);
  }

  #subscriptionName(group: string): string {
    const { namespace, options } = this.#session;
    const { subscriptions = {} } = options;
    if (Object.hasOwn(subscriptions, group)) return subscriptions[group] as string;
    return defaultSubscription(namespace, group);
  }

  /** The server's buffers hold the whole backlog only once it has caught up. Until then this errs high. */
  async unsettled(subscription: Subscription, start: number): Promise<number> {
    const info = await subscription.info();
    const buffered = info ? info.readBufferCount + info.retryBufferCount + info.outstandingMessagesCount : 0;
    if (info?.status === "Live" || !this.#session.readsStreams) return buffered;
    return Math.max(buffered, await this.countFrom(subscription.stream, (info && floorOf(info)) ?? start));
  }

  async #unread(stream: string, ref: CheckpointRef): Promise<number> {
    const { position, pending } = await readCheckpoint(ref);
    return pending.length + (await this.countFrom(stream, position));
  }

  async countFrom(stream: string, from: number): Promise<number> {
    const { streams } = this.#session;
    try {
      const first = await streams.first(stream, Math.max(0, from));
      return first === undefined ? 0 : (await streams.end(stream)) - first;
    } catch (error) {
      // A deleted source is its own group's problem, and must not hide the figures of the rest.
      if (hasCode(error, "RESOURCE_LOST")) return 0;
      throw error;
    }
  }
}

function checkHandlerTime({ name, handlerTime = 0 }: Timing, messageTimeout: number): void {
  if (messageTimeout <= 0 || handlerTime <= messageTimeout) return;
  const remedy = `Its subscription takes events back after ${messageTimeout} ms. Use that or less, or raise the subscription's message timeout.`;
  throw unsupported(NAME, `a timeout or ackWait of ${handlerTime} in group "${name}"`, remedy);
}
