// Draws one cloud or mesh, whose Y is up and which lies within ±1, under a camera that orbits it.

const VERTEX = `#version 300 es
in vec3 point;
uniform vec4 camera;  // Azimuth, elevation, zoom, and the canvas's height over its width.
uniform float size;
out vec3 seen;
out float height;
void main() {
  vec2 c = cos(camera.xy), s = sin(camera.xy);
  vec3 p = vec3(c.x * point.x + s.x * point.z, point.y, c.x * point.z - s.x * point.x);
  seen = vec3(p.x, c.y * p.y - s.y * p.z, s.y * p.y + c.y * p.z);
  height = point.y;
  gl_Position = vec4(camera.z * seen.xy * vec2(camera.w, 1.) / max(camera.w, 1.), -seen.z / 3., 1. - seen.z / 8.);
  gl_PointSize = size;
}`;

const FRAGMENT = `#version 300 es
precision highp float;
in vec3 seen;
in float height;
uniform bool isMesh;
out vec4 colour;
void main() {
  if (isMesh) {
    vec3 normal = normalize(cross(dFdx(seen), dFdy(seen)));
    colour = vec4(vec3(.9, .74, .52) * (.35 + .65 * max(dot(normal, normalize(vec3(-.4, .7, .6))), 0.)), 1.);
  } else {
    if (length(gl_PointCoord - .5) > .5) discard;
    colour = vec4(mix(vec3(.16, .35, .67), vec3(.98, .67, .2), .5 + .5 * height) * (.85 + .15 * seen.z), 1.);
  }
}`;

export class Scene {
  constructor(canvas) {
    const gl = canvas.getContext("webgl2", { preserveDrawingBuffer: true });
    if (!gl) throw new Error("this browser has no WebGL 2, which the viewer draws with");
    Object.assign(this, { canvas, gl, program: gl.createProgram(), camera: [-0.96, 0.3, 0.62], count: 0 });
    for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(this.program, shader);
    }
    gl.linkProgram(this.program);
    gl.useProgram(this.program);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.enableVertexAttribArray(0);
    gl.vertexAttribPointer(0, 3, gl.FLOAT, false, 0, 0);
    gl.enable(gl.DEPTH_TEST);
  }

  follow() {
    const { canvas, camera } = this;
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => {
      if (!event.buttons) return;
      camera[0] += event.movementX / 150;
      camera[1] = Math.max(-1.57, Math.min(1.57, camera[1] + event.movementY / 150));
      this.draw();
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      camera[2] *= Math.exp(-event.deltaY / 600);
      this.draw();
    };
    new ResizeObserver(() => {
      canvas.width = canvas.clientWidth * devicePixelRatio;
      canvas.height = canvas.clientHeight * devicePixelRatio;
      this.draw();
    }).observe(canvas);
    return this;
  }

  // `bytes` holds float32 points, or the corners of triangles.
  show(bytes, isMesh) {
    this.gl.bufferData(this.gl.ARRAY_BUFFER, bytes, this.gl.STATIC_DRAW);
    Object.assign(this, { count: bytes.byteLength / 12, isMesh });
    this.draw();
  }

  draw() {
    const { gl, canvas: { width, height } } = this;
    const uniform = (name) => gl.getUniformLocation(this.program, name);
    gl.viewport(0, 0, width, height);
    gl.clearColor(1, 1, 1, 1);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.uniform4f(uniform("camera"), ...this.camera, height / width);
    gl.uniform1f(uniform("size"), Math.max(1.5, (Math.min(width, height) * 0.6) / Math.sqrt(Math.max(this.count, 1000))));
    gl.uniform1i(uniform("isMesh"), this.isMesh);
    if (this.count) gl.drawArrays(this.isMesh ? gl.TRIANGLES : gl.POINTS, 0, this.count);
  }
}
