import { createBus, defineEvent, type Transport } from "../dist/index.js";
import { type Contender, type Handle, IN_FLIGHT, type Payload, TYPES, typeOf, type WorkloadName } from "./contender.ts";

const keyOf = ({ key }: Payload) => key;

const ON_A_BROKER: WorkloadName[] = [
  "ordered",
  "faulty",
  "flood",
  "latency",
  "keyed-latency",
  "tickets",
  "footprint",
  "footprint-x10",
  "idle",
  "hot-key",
  "inbox",
  "hears-all",
  "choosy",
];

/** Where all groups read one log. */
export const ON_A_LOG: WorkloadName[] = [
  ...ON_A_BROKER,
  "choosy-apart",
  "unshared-apart",
  "hears-all-unkeyed",
  "choosy-unkeyed",
];

/** Default settings but for `concurrency`, through the plain `publish`. Only the log of failed attempts is muted. */
export function lanebus(transport: (url: string) => Transport, workloads = ON_A_BROKER): Contender {
  return {
    name: "lanebus",
    workloads,
    transport,
    async open({ url, name, ordered, hearing }) {
      const define = (type: string) => defineEvent<Payload>(type, { key: ordered ? keyOf : undefined });
      const event = define("bench.event");
      const typed = Array.from({ length: TYPES }, (_, type) => define(`bench.type-${type}`));
      const bus = createBus({
        transport: transport(url),
        namespace: name,
        logger: { warn() {}, error: console.error },
      });
      let handler: Handle = () => {};
      for (const events of hearing?.map((types) => types.map((type) => typed[type])) ?? [[event]]) {
        const group = bus.group(hearing ? events[0].type : "bench", { concurrency: IN_FLIGHT });
        for (const each of events) group.on(each, (payload) => handler(payload));
      }
      await bus.setup();
      return {
        publish: (payload) => bus.publish(hearing ? typed[typeOf(payload)] : event, payload),
        consume(handle) {
          handler = handle;
          return bus.start();
        },
        close: () => bus.stop(),
      };
    },
  };
}
