/** Makes a bus poll an empty broker as fast as that can answer, where it would take seconds for each poll. */
import { connect } from "@nats-io/transport-node";
import pg from "pg";
import { createBus, type Transport } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { range } from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { postgres } from "../../src/transports/postgres/index.ts";

interface Hurried {
  transport: Transport;
  /** Lets some more polls happen. */
  prod(): Promise<unknown>;
  close(): Promise<void>;
}

/** The server is told to give up on each pull after a millisecond. */
async function hurriedNats(url: string, onPoll: () => void, inHurry: () => boolean): Promise<Hurried> {
  const connection = await connect({ servers: url });
  const publish = connection.publish.bind(connection);
  connection.publish = (subject, payload, options) => {
    if (!subject.includes(".MSG.NEXT.") || !inHurry()) return publish(subject, payload, options);
    onPoll();
    publish(subject, JSON.stringify({ ...JSON.parse(String(payload)), expires: 1e6 }), options);
  };
  return { transport: nats({ connection }), prod: () => sleep(10), close: () => connection.close() };
}

/** Each notification announces events on every route, and there are none. */
async function hurriedPostgres(url: string, onPoll: () => void, namespace: string): Promise<Hurried> {
  const pool = new pg.Pool({ connectionString: url }).on("acquire", onPoll);
  const herald = new pg.Client(url);
  await herald.connect();
  return {
    transport: postgres({ pool }),
    prod: () => herald.query("SELECT pg_notify(lanebus.channel($1), $2)", [namespace, range(17).join(" ")]),
    close: () => Promise.all([pool.end(), herald.end()]).then(() => {}),
  };
}

/** For NATS and PostgreSQL. RabbitMQ and memory push their events, so an idle bus on those does not poll. */
export async function startIdleBus(url: string, namespace: string) {
  let left = Infinity;
  const onPoll = () => left--;
  const { transport, prod, close } = await (url.startsWith("nats")
    ? hurriedNats(url, onPoll, () => left > 0)
    : hurriedPostgres(url, onPoll, namespace));
  const bus = createBus({ transport, namespace });
  bus.group("idle").on("*", () => {});
  await bus.start();
  return {
    async poll(count: number) {
      for (left = count; left > 0; ) await prod();
    },
    stop: () => bus.stop().then(close),
  };
}
