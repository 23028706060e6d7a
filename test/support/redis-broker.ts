import { routeOf } from "../../src/port/driver.ts";
import { openDriver } from "../../src/transports/redis/driver.ts";
import { redis } from "../../src/transports/redis/index.ts";
import { resolveOptions } from "../../src/transports/redis/options.ts";
import type { Broker } from "./broker.ts";
import { RedisServer } from "./redis-server.ts";

export function driverAt(url: string, namespace: string) {
  const settings = { namespace, service: "test", partitions: undefined, retention: undefined, report() {} };
  return openDriver(resolveOptions(url), settings);
}

export function eventOf(body: string) {
  return { type: "a", body, token: body, partition: undefined, to: undefined, note: undefined, delay: undefined };
}

export async function launchRedis(): Promise<Broker> {
  const server = await RedisServer.launch();
  const { url, port } = server;
  return {
    url,
    port,
    transport: (through = url) => redis(through),
    stop: (how) => server.stop(how),
    start: () => server.start(),
    dispose: () => server.dispose(),
    async inject(namespace, type, partition, body) {
      const driver = await driverAt(url, namespace);
      const event = { type, body, partition, token: "", to: undefined, note: undefined, delay: undefined };
      await driver.append([event]).finally(driver.close);
    },
    async census() {
      return { connections: (await server.call("CLIENT", "LIST")).trim().split("\n").length - 1, consumers: 0 };
    },
    async deleteQueue(namespace, group) {
      await server.call("XGROUP", "DESTROY", `lanebus:{${namespace}}:route:${routeOf(undefined)}`, group);
    },
    async raiseAlarm() {
      await server.call("CONFIG", "SET", "maxmemory", 1);
      return async () => void (await server.call("CONFIG", "SET", "maxmemory", 0));
    },
  };
}
