import { LanebusError } from "../../../errors.ts";
import type { MemberState } from "../../../kit/membership/group-member.ts";
import { ignore } from "../../../support/async.ts";
import { describe } from "../../../support/describe.ts";
import { withBodies } from "../consume/bodies.ts";
import { deliveryOf, type FeedEntry, isEvent, LINK_TYPE } from "../consume/entry.ts";
import { type FetcherSetup, SubscriptionFetcher, type Unpacked } from "../consume/fetcher.ts";
import { Gaps } from "../consume/gaps.ts";
import { floorOf, type Subscription, type SubscriptionInfo } from "../consume/subscription.ts";
import { SubscriptionClaim } from "../consume/subscription-claim.ts";
import { GroupAdmin } from "../state/group-admin.ts";
import { parkedStream } from "../storage/names.ts";
import { Member } from "./member.ts";

/** A member of a group with no key. The server shares out the events, so its roster entry serves only to count it. */
export class SubscriptionMember extends Member {
  #source: SubscriptionFetcher | undefined;
  #consuming: Promise<void> = Promise.resolve();

  override async start(): Promise<void> {
    const { session, spec, consume } = this.setup;
    const { packer, options, report, streams } = session;
    const subscriptions = session.subscriptionsOf(this.record);
    const admin = new GroupAdmin(session);
    const { start } = this.record;
    const toSource = subscriptions.source as Subscription;
    const info = await admin.subscribe(toSource, start, spec);
    const source = this.#fetcher(toSource, info, start, (entries) => this.#unpack(entries));
    const toReplays = subscriptions.replays;
    const readReplays = (found: SubscriptionInfo | undefined): SubscriptionFetcher | undefined =>
      toReplays &&
      found &&
      this.#fetcher(toReplays, found, 0, (entries) => Promise.all(entries.map((each) => packer.unpack(each))));
    const replays = readReplays(toReplays && (await admin.subscribeIfAllowed(toReplays, spec)));
    // Once there is a replay, a subscription that is missing and cannot be created is a fault.
    const findReplays =
      toReplays &&
      (async (): Promise<SubscriptionFetcher | undefined> =>
        (await streams.end(toReplays.stream)) > 0 ? readReplays(await admin.subscribe(toReplays, 0, spec)) : undefined);
    this.#source = source;
    await super.start();
    const timing = { pollInterval: options.pollInterval, handlerTime: spec.handlerTime ?? 0 };
    const feeds = { source, replays, findReplays };
    const claim = new SubscriptionClaim({ ...this.claimSetup(this.controller), ...timing, ...feeds, report });
    this.#consuming = consume(claim).finally(() => claim.close());
  }

  override async leave(): Promise<void> {
    this.controller.drain();
    await this.#consuming;
    await Promise.all([super.leave(), this.#storeFloor().catch(ignore)]);
  }

  protected override async state(isListed: boolean): Promise<MemberState> {
    await this.#storeFloor();
    return super.state(isListed);
  }

  /** What the server has parked is only a link to the replay, which must then stay. */
  protected async settledReplays(): Promise<number> {
    const { session } = this.setup;
    const { replays } = session.subscriptionsOf(this.record);
    const info = await replays?.info();
    const floor = (info && floorOf(info)) ?? 0;
    if (!replays || floor === 0) return 0;
    return (await session.streams.first(parkedStream(replays.stream, replays.name), 0)) === undefined ? floor : 0;
  }

  async #storeFloor(): Promise<void> {
    const floor = this.#source?.floor ?? 0;
    if (floor > this.record.start && !this.deleted) await this.setup.session.registry.advance(this.record, floor);
  }

  #fetcher(
    subscription: Subscription,
    info: SubscriptionInfo,
    start: number,
    unpack: FetcherSetup["unpack"],
  ): SubscriptionFetcher {
    const { session } = this.setup;
    const isSource = subscription.stream === this.record.external;
    return new SubscriptionFetcher({
      subscription,
      start,
      unpack,
      gaps: session.readsStreams && isSource ? new Gaps(session.streams, subscription.stream) : undefined,
      info,
      // The subscription of a stream that was deleted for good just stays empty.
      explainSilence: async () => session.readsStreams && session.streams.end(subscription.stream),
      isWanted: () => this.reload().then(() => !this.deleted && !this.reset.aborted),
      report: session.report,
    });
  }

  async #unpack(entries: readonly FeedEntry[]): Promise<Unpacked[]> {
    const { streams, readsStreams } = this.setup.session;
    if (!readsStreams) return entries.map((entry) => this.#unpackAsGiven(entry));
    const events = await withBodies(streams, this.record.external, entries);
    await this.checkBindings(events);
    return events.map((event) => (event ? deliveryOf(event) : "gone"));
  }

  #unpackAsGiven(entry: FeedEntry): Unpacked {
    if (!isEvent(entry)) return "gone";
    const isWanted = entry.eventType === LINK_TYPE || this.handles(entry.eventType);
    if (entry.data !== undefined || !isWanted) return deliveryOf(entry);
    const message = `Event ${describe(entry.title)} is binary or an unresolved link, which this server gives out only with --enable-atom-pub-over-http. It is parked: turn that on, and replay it.`;
    this.setup.session.report(new LanebusError("UNREADABLE", message));
    return "park";
  }
}
