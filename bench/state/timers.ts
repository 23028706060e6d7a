/**
 * Whether a million waiting timers slow a saga on PostgreSQL.
 * After a build: npx tsx bench/state/timers.ts [how many]
 */
import { createBus, defineEvent } from "../../dist/index.js";
import { postgres } from "../../dist/transports/postgres/index.js";
import { PostgresServer, sql } from "../../test/support/postgres-server.ts";
import { IN_FLIGHT, type Payload } from "../contender.ts";
import { format, markdownTable, median, perSecond, timed } from "../figures.ts";
import { checked, publishAll, traffic } from "../traffic.ts";
import { KEYS } from "./counters.ts";
import { Counted } from "./lanebus.ts";

const WAITING = Number(process.argv[2] ?? 1_000_000);
const [ROUNDS, STEPS, BURST, SINGLES] = [5, 5000, 2000, 20];
const DAY = 86_400_000;

const Armed = defineEvent<Payload>("bench.armed", { key: ({ index }) => `armed-${index}` });

/** Copies of a key that a step wrote, which are due over the next month. */
const FILL = `
  INSERT INTO lanebus.saga_states SELECT namespace, saga, sha256(('"w' || n || '"')::bytea), ('w' || n)::bytea, version, state
  FROM (TABLE lanebus.saga_states LIMIT 1) one, generate_series(1, ${WAITING}) n ORDER BY 3;
  INSERT INTO lanebus.saga_timers SELECT namespace, saga, sha256(('"w' || n || '"')::bytea), name, id, due, due, NULL, ('w' || n)::bytea, type, body
  FROM (TABLE lanebus.saga_timers LIMIT 1) one, generate_series(1, ${WAITING}) n,
    LATERAL (SELECT due_at + n * interval '30 days' / ${WAITING} AS due) later ORDER BY 3`;

async function open(url: string) {
  let onDone: (payload: Payload) => unknown;
  const bus = createBus({
    transport: postgres(url),
    hooks: { onAck: ({ type, data }) => type === Counted.type && onDone(data as Payload) },
  });
  bus
    .saga<Payload | number>("counters", { concurrency: IN_FLIGHT })
    .on(Counted, ({ version }, ctx) => {
      ctx.state = version;
      ctx.setTimer("far", DAY);
    })
    .on(Armed, (payload, ctx) => {
      ctx.state = payload;
      ctx.setTimer("now", 0);
    })
    .onTimer("far", () => {})
    .onTimer("now", (ctx) => {
      onDone(ctx.state as Payload);
      ctx.state = undefined;
    });
  await bus.start();
  const run = (event: typeof Counted, count: number) => {
    const { handle, done } = checked(count, false);
    onDone = handle;
    return timed(() =>
      Promise.all([publishAll({ publish: (each) => bus.publish(event, each) }, traffic(count, KEYS)), done]),
    );
  };
  async function measure() {
    const singles: number[] = [];
    while (singles.length < SINGLES) singles.push(await run(Armed, 1));
    return [perSecond(STEPS, await run(Counted, STEPS)), perSecond(BURST, await run(Armed, BURST)), median(singles)];
  }
  return { bus, measure, rounds: [] as number[][] };
}

const server = await PostgresServer.launch(process.env.POSTGRESQL_CONF);
try {
  const urls = [await server.createDatabase(), await server.createDatabase()];
  const sides = await Promise.all(urls.map(open));
  for (const { measure } of sides) await measure();
  await sql(urls[1], FILL);
  await server.admin("CHECKPOINT");
  // In turns, so that both meet the same noise.
  for (let round = 0; round < ROUNDS; round++) for (const { measure, rounds } of sides) rounds.push(await measure());
  await Promise.all(sides.map(({ bus }) => bus.stop()));
  const rows = sides.map(({ rounds }, side) => [
    format(KEYS + side * WAITING),
    ...rounds[0].map((_, figure) => format(median(rounds.map((round) => round[figure])))),
  ]);
  console.log(markdownTable(["Waiting timers", "Steps/s", "Timers/s", "One timer, ms"], rows));
} finally {
  await server.dispose();
}
