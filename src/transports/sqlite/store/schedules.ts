import type { ScheduleTable } from "../../../driver.ts";
import type { Access } from "./file.ts";
import { addRows } from "./outbox-rows.ts";

const SCHEDULES = "FROM lanebus_schedules WHERE namespace = @ns";

export function schedulesOf(access: Access): ScheduleTable {
  return {
    read: (name) =>
      access.read((sql) => {
        const rows = sql.all<[string]>(`SELECT schedule ${SCHEDULES} AND name = coalesce(?, name) ORDER BY name`, name);
        return { now: sql.now(), schedules: rows.map(([text]) => JSON.parse(text)) };
      }),
    write: (schedule, expected, entries) =>
      access.write((sql) => {
        const { name, version } = schedule;
        if (sql.value<string>(`SELECT version ${SCHEDULES} AND name = ?`, name) !== expected) return false;
        sql.run("REPLACE INTO lanebus_schedules VALUES (@ns, ?, ?, ?)", name, version, JSON.stringify(schedule));
        for (const entry of entries) addRows(sql, entry);
        return true;
      }),
    remove: (name) => access.write((sql) => sql.run(`DELETE ${SCHEDULES} AND name = ?`, name).changes > 0),
  };
}
