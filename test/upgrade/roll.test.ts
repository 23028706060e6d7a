import { expect, it, onTestFinished } from "vitest";
import { createBus } from "../../src/index.ts";
import { range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import type { Step } from "./instance.ts";
import { CURRENT, describeRelease, Instance, urlOf } from "./released.ts";

const namespace = "roll";
const nameOf = ({ from, key, n }: Step) => `${from}/${key}/${n}`;

/** Waits until each has handled new events of every kind, and has done so for keyed ones from each publisher. */
async function untilAllWork(...instances: Instance[]) {
  await Promise.all(
    instances.map((instance) => {
      const before = instance.said("handled").length;
      return instance.until(() => {
        const fresh = instance.said("handled").slice(before);
        const retried = ({ name }: Instance) =>
          fresh.some(({ from, key, attempt }) => from === name && key && attempt > 1);
        return instances.every(retried) && fresh.some(({ key }) => key === null);
      });
    }),
  );
}

async function stop(instance: Instance) {
  instance.tell("stop");
  await instance.exited;
  expect(instance.exit, instance.stderr).toBe(0);
}

function expectEachKeyInOrder(steps: Step[]) {
  for (const key of new Set(steps.flatMap(({ key }) => key ?? []))) {
    const order = steps.filter((step) => step.key === key).map(({ n }) => n);
    expect(order, key).toEqual(range(order.length, 1));
  }
}

async function rollAndRollBack(released: string, broker: string, database?: string) {
  if (database) await sql(database, "CREATE TABLE handled (id serial, origin text, key text, n integer)");
  const instances: Instance[] = [];
  const start = (name: string, root: string) => {
    const instance = new Instance({ name, root, broker, namespace, database });
    onTestFinished(() => instance.kill());
    instances.push(instance);
    return instance;
  };

  let running = start("old", released);
  await untilAllWork(running);
  for (const [name, root] of Object.entries({ new: CURRENT, "old again": released })) {
    const next = start(name, root);
    await next.until(() => next.reports.length > 0);
    await untilAllWork(running, next);
    await stop(running);
    running = next;
    await untilAllWork(running);
  }

  running.tell("quiet");
  await running.until(() => running.said("quiet").length > 0);
  const published = instances.flatMap((instance) => instance.said("published")).map(nameOf);
  const handled = () => instances.flatMap((instance) => instance.said("handled")).sort((a, b) => a.at - b.at);
  const missing = () => {
    const names = new Set(handled().map(nameOf));
    return published.filter((name) => !names.has(name));
  };
  await until(() => missing().length === 0, missing);
  await using observer = createBus({ transport: fromUrl(broker), namespace, createNamespace: false });
  await until(async () => (await statsOf(observer, "g")).backlog === 0);
  expect((await statsOf(observer, "g")).dead).toBe(0);
  await stop(running);

  // Every stop was graceful, so nothing may come twice either.
  const done: Step[] = database
    ? await sql(database, `SELECT origin AS "from", key, n FROM handled ORDER BY id`)
    : handled();
  expect(done.map(nameOf).sort()).toEqual(published.sort());
  expectEachKeyInOrder(done);
  const complaints = instances.flatMap(({ stderr }) => stderr.match(/^lanebus:.*/gm) ?? []);
  expect(complaints.filter((line) => !line.includes("planned failure"))).toEqual([]);
}

describeRelease("a roll from the released version and back, under traffic", (released) => {
  const title = "loses nothing and keeps each key's order";

  describeWith("nats-server", natsServerPath, "on NATS", () => {
    it(title, async () => rollAndRollBack(released(), await urlOf(NatsServer.launch())));
  });

  describeWith("rabbitmq-server", rabbitServerPath, "on RabbitMQ", () => {
    it(title, async () => rollAndRollBack(released(), await urlOf(RabbitServer.launch())));
  });

  describeWith("postgres", postgresPath, "on PostgreSQL", () => {
    it(title, async () => rollAndRollBack(released(), await urlOf(PostgresServer.launch())));
  });

  describeWith("nats-server and postgres", natsServerPath && postgresPath, "through the outbox and the inbox", () => {
    it(title, async () => {
      const [broker, database] = await Promise.all([urlOf(NatsServer.launch()), urlOf(PostgresServer.launch())]);
      await rollAndRollBack(released(), broker, database);
    });
  });
});
