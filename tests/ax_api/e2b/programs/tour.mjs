// Uses each part of the API once, through the npm package.
import assert from 'node:assert/strict'
import { writeFileSync } from 'node:fs'
import { CommandExitError, NotFoundError, Sandbox, Template, TimeoutError } from 'e2b'

let box = await Sandbox.create({ metadata: { a: 'b c/é' }, envs: { A: '1' } })
assert.equal((await box.commands.run('echo $A $(id -un)')).stdout, '1 user\n')
await assert.rejects(box.commands.run('exit 4'), (error) => error instanceof CommandExitError && error.exitCode === 4)
await assert.rejects(box.commands.run('sleep 100', { timeoutMs: 300 }), TimeoutError)

let report
const changed = new Promise((resolve) => (report = resolve))
const watch = await box.files.watchDir('.', report)
await box.files.write('file', 'x'.repeat(2 << 20))
assert.equal((await changed).name, 'file')
await watch.stop()
await box.files.write([{ path: 'a/é', data: 'one' }, { path: 'a/empty', data: '' }])
assert.deepEqual((await box.files.list('a')).map((each) => [each.name, each.size]), [['empty', 0], ['é', 3]])
assert.equal(await box.files.read('a/empty'), '')
assert.equal(await (await fetch(await box.downloadUrl('a/é'))).text(), 'one')
await assert.rejects(box.files.read('absent'), NotFoundError)

let seen = ''
const terminal = await box.pty.create({ rows: 21, cols: 71, onData: (data) => (seen += Buffer.from(data)) })
await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(seen, /21 71/)

const cat = await box.commands.run('cat', { background: true, stdin: true, timeoutMs: 0 })
await cat.disconnect()
await box.pause()
assert.equal(await box.isRunning(), false)
const [listed] = await Sandbox.list({ query: { metadata: { a: 'b c/é' }, state: ['paused'] } }).nextItems()
box = await Sandbox.connect(listed.sandboxId)
const again = await box.commands.connect(cat.pid)
await box.commands.sendStdin(cat.pid, 'kept')
await box.commands.closeStdin(cat.pid)
assert.equal((await again.wait()).stdout, 'kept')

await box.setTimeout(600_000)
await box.updateNetwork({ denyOut: ['0.0.0.0/0'] })
assert.ok((await box.getMetrics())[0].memUsed > 0)
const [fork] = await box.fork()
assert.equal((await fork.files.read('file')).length, 2 << 20)
assert.ok(await Sandbox.deleteSnapshot((await box.createSnapshot()).snapshotId))
await box.kill()
await assert.rejects(box.getInfo(), NotFoundError)

writeFileSync(`${import.meta.dirname}/page`, 'copied')
const template = Template({ fileContextPath: import.meta.dirname })
  .fromDockerfile('FROM ax.internal/base\nWORKDIR /srv\nCOPY page .\nRUN cat page page > twice')
const built = await Template.build(template, 'site:v1')
assert.ok(await Template.exists('site'))
assert.equal((await Template.getTags('site'))[0].buildId, built.buildId)
const site = await Sandbox.create('site:v1')
assert.equal((await site.commands.run('cat twice')).stdout, 'copiedcopied')
await site.kill()
console.log('done')
